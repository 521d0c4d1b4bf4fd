// The matching cost on a CPU, as in fastdetr/reference/match_cost.py. Only an image's real targets cost any time.
#pragma once

#include <cstdint>
#include <string>

#include "common/instruction_sets.h"
#include "common/threads.h"

namespace fastdetr::match_cost {

struct Costs {
  const float* logits;         // [layers, images, queries, classes]
  const float* coords;         // [layers, images, queries, 4]
  const int64_t* labels;       // [images, capacity]
  const float* target_coords;  // [images, capacity, 4]
  const int64_t* counts;       // [images]
  float* cost;                 // [layers, images, capacity, queries]
  int64_t layers, images, queries, classes, capacity;
  bool focal;
  float cost_class, cost_l1, cost_giou, alpha, gamma, iou_eps;
};

void fill(const Costs& costs, const Threads& threads, const std::string& instruction_set);

// `problem` counts the images of all layers.
template <InstructionSet>
void fill_problem(const Costs& costs, int64_t problem);

}  // namespace fastdetr::match_cost
