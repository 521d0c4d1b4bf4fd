// One thread's rows. Built once per instruction set.
#include "common/sigmoid.h"
#include "sigmoid_loss/negatives.h"

namespace fastdetr::sigmoid_loss {
namespace {

struct Scored {
  Floats loss, slope;
};

FASTDETR_INLINE Scored score_vector(const Negatives& negatives, Floats x) {
  const Sigmoid s = sigmoid(x);
  const Floats softplus = -s.log_not_p;
  const Floats focus = negatives.weight * exp_nonpositive(negatives.gamma * s.log_p);
  const float growth = negatives.focus_is_constant ? 0 : negatives.gamma;
  return {focus * softplus, focus * (s.p + growth * s.not_p * softplus)};
}

FASTDETR_INLINE float sum(const float* values, int64_t count) {
  Floats lanes = {};
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) lanes += load<kLanes>(values + index);
  float total = 0;
  for (; index < count; ++index) total += values[index];
  for (int lane = 0; lane < kLanes; ++lane) total += lanes[lane];
  return total;
}

}  // namespace

template <>
void score_rows<kInstructionSet>(const Negatives& given, int64_t first_row, int64_t end_row, Worker& worker) {
  const Negatives negatives = given;  // a local copy, which the stores cannot alias
  const int64_t count = (end_row - first_row) * negatives.classes;
  const float* logits = negatives.logits + first_row * negatives.classes;
  float* slopes = negatives.slopes + first_row * negatives.classes;
  float* losses = reinterpret_cast<float*>(worker.scratch((count + kLanes) * sizeof(float)));

  // The rows are taken as one sequence, so that few classes still fill the vectors.
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) {
    const Scored scored = score_vector(negatives, load<kLanes>(logits + index));
    store(losses + index, scored.loss);
    store(slopes + index, scored.slope);
  }
  Floats rest = {};
  for (int lane = 0; lane < count - index; ++lane) rest[lane] = logits[index + lane];
  const Scored scored = score_vector(negatives, rest);
  store(losses + index, scored.loss);
  for (int lane = 0; lane < count - index; ++lane) slopes[index + lane] = scored.slope[lane];

  for (int64_t row = first_row; row < end_row; ++row) {
    negatives.sums[row] = sum(losses + (row - first_row) * negatives.classes, negatives.classes);
  }
}

}  // namespace fastdetr::sigmoid_loss
