// One head of one image, forward and backward. Built once per instruction set.
#include "deformable_attention/geometry.h"
#include "deformable_attention/query_block.h"

namespace fastdetr::deformable {
namespace {

// One head's channels at every pixel, in whole vectors.
template <class Float>
struct Map {
  Float* first;
  int64_t stride;
  Float* off_map;  // zeros to read, or a sink to add to

  FASTDETR_INLINE Float* at(int64_t pixel) const { return first + pixel * stride; }
};

// Where each corner of each query's sample lies. Computed in vectors, this leaves the inner loops with no branch.
template <class Float>
struct Corners {
  Float* at[4][kLanes];

  FASTDETR_INLINE Corners(const Sample& sample, Map<Float> map) {
    for (int corner = 0; corner < 4; ++corner) {
#pragma GCC unroll 1  // unrolled, it would not be vectorised
      for (int lane = 0; lane < kLanes; ++lane) {
        const int pixel = sample.pixel[corner][lane];
        Float* const on_map = map.at(pixel < 0 ? 0 : pixel);
        at[corner][lane] = pixel == kOffMap ? map.off_map : on_map;
      }
    }
  }
};

FASTDETR_INLINE void copy_floats(const float* from, float* to, int count) {
  if (count < kLanes) {
    __builtin_memcpy(to, from, sizeof(float) * count);
    return;
  }
  const int last = count - kLanes;  // this vector may overlap the one before it
  for (int index = 0; index < last; index += kLanes) store(to + index, load<kLanes>(from + index));
  store(to + last, load<kLanes>(from + last));
}

FASTDETR_INLINE void clear(Floats* vectors, int64_t count) { __builtin_memset(vectors, 0, sizeof(Floats) * count); }

FASTDETR_INLINE float* as_floats(Floats* vectors) { return reinterpret_cast<float*>(vectors); }

// With `Vectors` per head known to the compiler, or 0 for any number.
template <int Vectors>
class Head {
 public:
  Head(const Problem& problem, const Task& task, Worker& worker, bool backward)
      : problem_(problem), task_(task), worker_(worker), vectors_(divide_up(problem.channels, kLanes)) {
    // Pixels that lie a power of two apart share few cache sets, so values that are read often are copied together.
    const bool read_often = (task.end_query - task.first_query) * problem.points > problem.pixels;
    packs_ = read_often || problem.channel_stride != 1 || problem.channels % kLanes != 0;

    const int64_t packed = packs_ ? problem.pixels * vectors() : 0;
    const int64_t inputs = 3 * problem.points + problem.num_levels * problem.reference_size;
    const int64_t each_way = packed + vectors() + inputs;
    const int64_t block = kLanes * vectors();
    Floats* memory = reinterpret_cast<Floats*>(worker.scratch(sizeof(Floats) * (block + each_way * (1 + backward))));
    channels_ = memory;
    inputs_ = lay_out(memory + block);
    if (backward) grads_ = lay_out(memory + block + each_way);
    value_ = read_value();
  }

  void forward(float* output) {
    for (int64_t query = task_.first_query; query < task_.end_query; query += kLanes) {
      const QueryBlock block(problem_, task_, query);
      read_inputs(block);
      clear(channels_, kLanes * vectors());
      for_each_point([&](const Sample& sample, int, int point) { gather(sample, inputs_.weights[point], block.size); });
      const auto rows = block.rows(output, problem_.channels);
      block.prefetch_next(rows);
      for (int lane = 0; lane < block.size; ++lane) copy_floats(channels_of(lane), rows.row(lane), problem_.channels);
    }
  }

  void backward(const Gradients& gradients) {
    const int64_t pixel_stride = problem_.heads * problem_.channels;
    float* const image = gradients.value + task_.image * problem_.pixels * pixel_stride;
    float* const result = image + task_.head * problem_.channels;
    Map<float> grad_value{result, pixel_stride, as_floats(grads_.off_map)};
    if (packs_) grad_value = {as_floats(grads_.packed), vectors() * kLanes, grad_value.off_map};
    clear(grads_.off_map, vectors());
    for (int pixel = 0; pixel < problem_.pixels; ++pixel) {
      for (int vector = 0; vector < vectors(); ++vector) store(grad_value.at(pixel) + vector * kLanes, Floats{});
    }

    for (int64_t query = task_.first_query; query < task_.end_query; query += kLanes) {
      backward_block(QueryBlock(problem_, task_, query), gradients, grad_value);
    }

    if (!packs_) return;
    for (int pixel = 0; pixel < problem_.pixels; ++pixel) {
      copy_floats(grad_value.at(pixel), result + pixel * pixel_stride, problem_.channels);
    }
  }

 private:
  // Scratch for the inputs, or for their gradients. The first three hold a block's columns.
  struct Arrays {
    Floats *locations, *weights, *references, *off_map, *packed;
  };

  Arrays lay_out(Floats* memory) const {
    Arrays arrays;
    arrays.locations = memory;
    arrays.weights = arrays.locations + 2 * problem_.points;
    arrays.references = arrays.weights + problem_.points;
    arrays.off_map = arrays.references + problem_.num_levels * problem_.reference_size;
    arrays.packed = arrays.off_map + vectors();
    return arrays;
  }

  FASTDETR_INLINE int vectors() const { return Vectors ? Vectors : vectors_; }
  FASTDETR_INLINE float* channels_of(int lane) const { return as_floats(channels_ + lane * vectors()); }

  Map<const float> read_value() const {
    const float* head = problem_.value + task_.image * problem_.image_stride + task_.head * problem_.head_stride;
    clear(inputs_.off_map, vectors());
    if (!packs_) return {head, problem_.pixel_stride, as_floats(inputs_.off_map)};
    for (int64_t pixel = 0; pixel < problem_.pixels; ++pixel) {
      const float* from = head + pixel * problem_.pixel_stride;
      Floats* to = inputs_.packed + pixel * vectors();
      to[vectors() - 1] = Floats{};
      if (problem_.channel_stride == 1) {
        copy_floats(from, as_floats(to), problem_.channels);
        continue;
      }
      for (int channel = 0; channel < problem_.channels; ++channel) {
        as_floats(to)[channel] = from[channel * problem_.channel_stride];
      }
    }
    return {as_floats(inputs_.packed), vectors() * kLanes, as_floats(inputs_.off_map)};
  }

  void read_inputs(const QueryBlock& block) {
    worker_.allow_interrupt(int64_t{kLanes} * problem_.points * problem_.channels);
    block.read_columns(block.rows(problem_.locations, 2 * problem_.points), inputs_.locations);
    block.read_columns(block.rows(problem_.weights, problem_.points), inputs_.weights);
    if (problem_.reference_size == 0) return;
    block.read_columns(block.references(), inputs_.references);
    softmax(inputs_.weights, problem_.points);
  }

  // Calls `visit(sample, level, point)`.
  template <class Visit>
  FASTDETR_INLINE void for_each_point(Visit visit) const {
    int start = 0;
    int point = 0;
    for (int index = 0; index < problem_.num_levels; ++index) {
      const Level level = problem_.levels[index];
      const Floats* reference = inputs_.references + index * problem_.reference_size;
      for (const int end = point + level.points; point < end; ++point) {
        visit(Sample(problem_, level, start, point, inputs_.locations + 2 * point, reference), index, point);
      }
      start += level.height * level.width;
    }
  }

  // Adds one point's weighted value to each query's channels.
  FASTDETR_INLINE void gather(const Sample& sample, Floats weight, int queries) {
    const Corners<const float> value(sample, value_);
    Floats* const channels = channels_;
    Floats factor[4];
    for (int corner = 0; corner < 4; ++corner) factor[corner] = weight * sample.share[corner];
    for (int lane = 0; lane < queries; ++lane) {
      for (int vector = 0; vector < vectors(); ++vector) {
        Floats sum = channels[lane * vectors() + vector];
        for (int corner = 0; corner < 4; ++corner) {
          sum += factor[corner][lane] * load<kLanes>(value.at[corner][lane] + vector * kLanes);
        }
        channels[lane * vectors() + vector] = sum;
      }
    }
  }

  // Adds each query's gradient to one point's corners, and gives the gradient's dot product with each corner's value.
  FASTDETR_INLINE void scatter(const Sample& sample, Floats weight, int queries, Map<float> grad_value, Floats* dots) {
    const Corners<const float> value(sample, value_);
    const Corners<float> sums(sample, grad_value);
    const Floats* const channels = channels_;
    Floats factor[4];
    Floats products[4][kLanes];
    for (int corner = 0; corner < 4; ++corner) {
      factor[corner] = weight * sample.share[corner];
      for (int lane = queries; lane < kLanes; ++lane) products[corner][lane] = Floats{};
    }
    for (int lane = 0; lane < queries; ++lane) {
#pragma GCC unroll 4
      for (int corner = 0; corner < 4; ++corner) {
        const float* from = value.at[corner][lane];
        float* to = sums.at[corner][lane];
        const float share = factor[corner][lane];
        Floats product = {};
        for (int vector = 0; vector < vectors(); ++vector) {
          const Floats gradient = channels[lane * vectors() + vector];
          product += gradient * load<kLanes>(from + vector * kLanes);
          store(to + vector * kLanes, load<kLanes>(to + vector * kLanes) + share * gradient);
        }
        products[corner][lane] = product;
      }
    }
    for (int corner = 0; corner < 4; ++corner) dots[corner] = sum_each(products[corner]);
  }

  void backward_block(const QueryBlock& block, const Gradients& gradients, Map<float> grad_value) {
    const int references = problem_.num_levels * problem_.reference_size;
    read_inputs(block);
    clear(grads_.references, references);
    const auto grad_output = block.rows(gradients.output, problem_.channels);
    block.prefetch_next(grad_output);
    for (int lane = 0; lane < block.size; ++lane) {
      channels_[(lane + 1) * vectors() - 1] = Floats{};
      copy_floats(grad_output.row(lane), channels_of(lane), problem_.channels);
    }

    for_each_point([&](const Sample& sample, int level, int point) {
      const Floats weight = inputs_.weights[point];
      Floats dots[4];
      scatter(sample, weight, block.size, grad_value, dots);
      grads_.weights[point] = Floats{};
      for (int corner = 0; corner < 4; ++corner) grads_.weights[point] += sample.share[corner] * dots[corner];
      const Floats* row_share = sample.rows.share;
      const Floats* column_share = sample.columns.share;
      const Floats along_x = row_share[0] * (dots[1] - dots[0]) + row_share[1] * (dots[3] - dots[2]);
      const Floats along_y = column_share[0] * (dots[2] - dots[0]) + column_share[1] * (dots[3] - dots[1]);
      position_backward(weight * along_x, sample.x, level, point, 0, problem_.levels[level].width);
      position_backward(weight * along_y, sample.y, level, point, 1, problem_.levels[level].height);
    });

    if (problem_.reference_size) softmax_backward(inputs_.weights, grads_.weights, problem_.points);
    block.write_columns(grads_.locations, block.rows(gradients.locations, 2 * problem_.points));
    block.write_columns(grads_.weights, block.rows(gradients.weights, problem_.points));
    if (gradients.references) block.write_columns(grads_.references, block.rows(gradients.references, references));
  }

  // From the gradient of a position in pixels to those of its location or offset, and of its reference.
  FASTDETR_INLINE void position_backward(Floats gradient, const Position& position, int level, int point, int axis,
                                         float side) {
    if (problem_.discrete) gradient = Floats{};
    grads_.locations[2 * point + axis] = gradient * position.slope;
    if (problem_.reference_size == 0) return;
    Floats* reference = grads_.references + level * problem_.reference_size;
    reference[axis] += gradient * side;
    if (problem_.reference_size == 2) return;
    reference[2 + axis] += gradient * side * inputs_.locations[2 * point + axis] * problem_.point_scales[point];
  }

  const Problem problem_;
  const Task task_;
  Worker& worker_;
  const int vectors_;
  bool packs_;
  Floats* channels_;  // a row for each query of a block: its output, or the output's gradient
  Arrays inputs_, grads_;
  Map<const float> value_;
};

template <class Run>
void with_head(const Problem& problem, const Task& task, Worker& worker, bool backward, Run run) {
  // Heads of 16 and 32 channels are by far the most common.
  switch (divide_up(problem.channels, kLanes)) {
    case 16 / kLanes:
      return run(Head<16 / kLanes>(problem, task, worker, backward));
    case 32 / kLanes:
      return run(Head<32 / kLanes>(problem, task, worker, backward));
    default:
      return run(Head<0>(problem, task, worker, backward));
  }
}

}  // namespace

template <>
void forward_task<kInstructionSet>(const Problem& problem, float* output, const Task& task, Worker& worker) {
  with_head(problem, task, worker, false, [&](auto head) { head.forward(output); });
}

template <>
void backward_task<kInstructionSet>(const Problem& problem, const Gradients& gradients, const Task& task,
                                    Worker& worker) {
  with_head(problem, task, worker, true, [&](auto head) { head.backward(gradients); });
}

}  // namespace fastdetr::deformable
