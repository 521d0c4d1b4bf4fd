// One assignment problem and the solver's working state, shared by the CPU and CUDA builds.
//
// The algorithms are written once, against a "team" that works on one problem: a CPU thread with
// SIMD lanes, or a CUDA block. Every member follows the same control flow. A team provides
//   rank, size            this member and their number, for strided loops
//   group, groups         a group scans one row by itself (a warp, or the CPU thread)
//   leads(), leads_group(), owns(slot), sync(), min(choice), broadcast(value), shrink_for(rows)
//   scan_row, best_two    by one group
//   relax, cheapest_free  by the whole team
//   forget_slots, column_replaced   notices for a team that caches costs by slot
//   allow_interrupt(work)           where a CPU thread may throw, after Ctrl-C
//
// Everything has internal linkage, because it is compiled once per instruction set.
#pragma once

#include <cmath>
#include <type_traits>

#include "assignment/batch.h"
#include "common/inline.h"

#ifdef __CUDACC__
#define FASTDETR_TEAM __device__ __forceinline__
#else
#define FASTDETR_TEAM inline
#endif

namespace fastdetr {
namespace {

constexpr double kInf = INFINITY;
constexpr double kClosed = NAN;  // a distance that no comparison updates or selects
constexpr int kNone = -1;
constexpr int kPool = -2;  // the zero-cost stand-in row that holds every free column
constexpr int kMaxGroups = 8;

struct Choice {
  double value;
  int index;
};

struct BestTwo {
  Choice best;
  double second;
};

// The shorter side is always the rows, so every row gets a column.
template <class Cost>
struct Problem {
  const Cost* cost;
  int64_t row_stride, col_stride;
  int rows, cols;
  bool rows_are_targets, count_is_valid;

  FASTDETR_INLINE Problem(const Batch& batch, int64_t index) {
    int64_t cost_offset = 0, count_offset = 0;
    for (int dim = kBatchDims - 1; dim >= 0; --dim) {
      const int64_t position = index % batch.shape[dim];
      index /= batch.shape[dim];
      cost_offset += position * batch.cost_strides[dim];
      count_offset += position * batch.count_strides[dim];
    }
    const int64_t count = batch.num_targets ? batch.num_targets[count_offset] : batch.capacity;
    count_is_valid = count >= 0 && count <= batch.capacity;
    const int targets = count_is_valid ? static_cast<int>(count) : 0;
    cost = static_cast<const Cost*>(batch.cost) + cost_offset;
    // A square problem can go either way: take the one with contiguous rows.
    rows_are_targets = targets < batch.queries || (targets == batch.queries && batch.query_stride == 1);
    rows = rows_are_targets ? targets : batch.queries;
    cols = rows_are_targets ? batch.queries : targets;
    row_stride = rows_are_targets ? batch.target_stride : batch.query_stride;
    col_stride = rows_are_targets ? batch.query_stride : batch.target_stride;
  }

  FASTDETR_INLINE Cost at(int row, int col) const { return cost[row * row_stride + col * col_stride]; }
};

// Room for whole SIMD vectors, and it keeps every array of the state 64-byte aligned.
FASTDETR_INLINE int padded(int count) { return (count + 15) & ~15; }

// Columns in use live in "slots". All other columns are free and share one dual value, `level`,
// so a search step visits the slots plus the row's cheapest free column, never the whole row.
template <class Cost>
struct State {
  // Per slot.
  double *dual, *distance, *closed_at;
  int64_t* reached_from;  // as wide as a distance, so one SIMD mask updates both
  int *column, *owner;
  // Per row. `spare` is its cheapest free column; once that is taken, `spare_cost` is a lower bound.
  double* spare_cost;
  int *spare, *slot_of_row;
  // Per column: 0 when free and infinite when taken, to be added to a cost.
  Cost* taken;
  // For bidding: per column, per row, and per simultaneous bidder.
  double* price;
  int *holder, *waiting;
  Choice* bids;

  // Each team member keeps its own equal copy of these.
  int slots = 0;
  double level = 0;

  State() = default;

  FASTDETR_INLINE State(char* memory, int rows, int cols) {
    for_each_array(rows, cols, [&](auto*& array, int length) {
      // Through an integer, nvcc would forget that the memory is shared.
      array = reinterpret_cast<std::remove_reference_t<decltype(array)>>(memory);
      memory += sizeof(*array) * padded(length);
    });
  }

  template <class Visit>
  FASTDETR_INLINE void for_each_array(int rows, int cols, Visit visit) {
    visit(dual, rows);
    visit(distance, rows);
    visit(closed_at, rows);
    visit(reached_from, rows);
    visit(column, rows);
    visit(owner, rows);
    visit(spare_cost, rows);
    visit(spare, rows);
    visit(slot_of_row, rows);
    visit(taken, cols);
    visit(price, cols);
    visit(holder, cols);
    visit(waiting, rows);
    visit(bids, kMaxGroups);
  }
};

template <class Cost>
FASTDETR_INLINE size_t state_bytes(int rows, int cols) {
  size_t bytes = 0;
  State<Cost>().for_each_array(rows, cols, [&](auto*& array, int length) { bytes += sizeof(*array) * padded(length); });
  return bytes;
}

}  // namespace
}  // namespace fastdetr
