// Multi-scale deformable attention on a CPU, in fp32. fastdetr/reference/deformable_attention.py defines it.
//
// A task is one head of one image. No other task adds to its share of the value's gradient, so the backward pass
// needs no atomics, and gives the same bits on any number of threads.
#pragma once

#include <cstdint>
#include <string>

#include "common/instruction_sets.h"
#include "common/threads.h"

namespace fastdetr::deformable {

struct Level {
  int height, width, points;
};

// Every array but the value is contiguous.
struct Problem {
  const float* value;         // [batch, pixels, heads, channels]
  const float* locations;     // [batch, queries, heads, points, 2]; offsets, if there are references
  const float* weights;       // [batch, queries, heads, points]; logits, if there are references
  const float* references;    // [batch, queries, num_levels, reference_size], or null
  const float* point_scales;  // [points], what multiplies an offset from a box; or null
  const Level* levels;
  int64_t image_stride, pixel_stride, head_stride, channel_stride;
  int64_t batch, pixels, queries, heads;
  int channels, points, num_levels;
  int reference_size;  // 0, 2 for a point, or 4 for a box
  bool discrete;
};

// All contiguous, and shaped as in Problem.
struct Gradients {
  const float* output;  // [batch, queries, heads, channels]
  float* value;
  float* locations;
  float* weights;
  float* references;  // each head's share: [batch, queries, heads, num_levels, reference_size]; or null
};

struct Task {
  int64_t image, head, first_query, end_query;
};

template <InstructionSet>
void forward_task(const Problem& problem, float* output, const Task& task, Worker& worker);
template <InstructionSet>
void backward_task(const Problem& problem, const Gradients& gradients, const Task& task, Worker& worker);

// `output` is [batch, queries, heads, channels].
void forward(const Problem& problem, float* output, const Threads& threads, const std::string& instruction_set);
void backward(const Problem& problem, const Gradients& gradients, const Threads& threads,
              const std::string& instruction_set);

}  // namespace fastdetr::deformable
