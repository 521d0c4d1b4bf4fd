// A block of queries, one in each vector lane, so that softmax and geometry are plain arithmetic on vectors.
#pragma once

#include "common/floats.h"
#include "deformable_attention/problem.h"

namespace fastdetr::deformable {
namespace {

// One head's part of a [batch, queries, heads, length] array, from one query on.
template <class Float>
struct QueryRows {
  Float* first;
  int64_t stride;
  int length;

  Float* row(int query) const { return first + query * stride; }
};

// Between 1 and kLanes neighbouring queries of one head.
struct QueryBlock {
  const Problem& problem;
  int64_t first;  // counted through the batch
  int64_t head;
  int size, next_size;

  QueryBlock(const Problem& problem, const Task& task, int64_t query)
      : problem(problem),
        first(task.image * problem.queries + query),
        head(task.head),
        size(at_most_a_block(task.end_query - query)),
        next_size(at_most_a_block(task.end_query - query - size)) {}

  static int at_most_a_block(int64_t queries) { return queries < kLanes ? static_cast<int>(queries) : kLanes; }

  template <class Float>
  QueryRows<Float> rows(Float* array, int length) const {
    return {array + (first * problem.heads + head) * length, problem.heads * length, length};
  }

  QueryRows<const float> references() const {
    const int length = problem.num_levels * problem.reference_size;
    return {problem.references + first * length, length, length};
  }

  // A head's rows are short and far apart, so the processor does not fetch them ahead by itself.
  template <class Float>
  FASTDETR_INLINE void prefetch_next(QueryRows<Float> array) const {
    constexpr int kFloatsPerLine = 16;
    for (int query = size; query < size + next_size; ++query) {
      for (int index = 0; index < array.length; index += kFloatsPerLine) {
        __builtin_prefetch(array.row(query) + index, /*write=*/0, /*locality=*/2);
      }
    }
  }

  // Makes `columns[i][lane]` number i of that lane's query. Spare lanes repeat the last query.
  void read_columns(QueryRows<const float> from, Floats* columns) const {
    const auto row = [&](int lane) { return from.row(lane < size ? lane : size - 1); };
    prefetch_next(from);
    int column = 0;
    for (; column + kLanes <= from.length; column += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) columns[column + lane] = load<kLanes>(row(lane) + column);
      transpose(columns + column);
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int rest = column; rest < from.length; ++rest) columns[rest][lane] = row(lane)[rest];
    }
  }

  // The reverse of read_columns. It overwrites `columns`.
  void write_columns(Floats* columns, QueryRows<float> to) const {
    prefetch_next(to);
    int column = 0;
    for (; column + kLanes <= to.length; column += kLanes) {
      transpose(columns + column);
      for (int lane = 0; lane < size; ++lane) store(to.row(lane) + column, columns[column + lane]);
    }
    for (int lane = 0; lane < size; ++lane) {
      for (int rest = column; rest < to.length; ++rest) to.row(lane)[rest] = columns[rest][lane];
    }
  }
};

inline void softmax(Floats* logits, int count) {
  Floats largest = logits[0];
  for (int index = 1; index < count; ++index) largest = logits[index] > largest ? logits[index] : largest;
  Floats total = {};
  for (int index = 0; index < count; ++index) {
    logits[index] = exp_nonpositive(logits[index] - largest);
    total += logits[index];
  }
  const Floats inverse = 1 / total;
  for (int index = 0; index < count; ++index) logits[index] *= inverse;
}

// Turns the gradient of the softmax's weights into that of its logits.
inline void softmax_backward(const Floats* weights, Floats* gradient, int count) {
  Floats mean = {};
  for (int index = 0; index < count; ++index) mean += weights[index] * gradient[index];
  for (int index = 0; index < count; ++index) gradient[index] = weights[index] * (gradient[index] - mean);
}

}  // namespace
}  // namespace fastdetr::deformable
