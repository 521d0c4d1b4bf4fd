// The loss of logits that belong to no object: weight * p^gamma * softplus(x), with p = sigmoid(x).
//
// Nearly all of a detector's logits are such, in the focal loss and in all its relatives. As PyTorch ops, the loss and
// its slope take a dozen passes over them.
#pragma once

#include <cstdint>
#include <string>

#include "common/instruction_sets.h"
#include "common/threads.h"

namespace fastdetr::sigmoid_loss {

struct Negatives {
  const float* logits;  // [rows, classes]
  float* sums;          // [rows]
  float* slopes;        // [rows, classes]
  int64_t rows, classes;
  float weight, gamma;
  bool focus_is_constant;  // whether p^gamma is left out of the slope
};

void score(const Negatives& negatives, const Threads& threads, const std::string& instruction_set);

template <InstructionSet>
void score_rows(const Negatives& negatives, int64_t first_row, int64_t end_row, Worker& worker);

}  // namespace fastdetr::sigmoid_loss
