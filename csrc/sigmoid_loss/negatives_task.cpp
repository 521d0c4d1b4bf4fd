// One thread's rows. Built once per instruction set.
#include "common/floats.h"
#include "sigmoid_loss/negatives.h"

namespace fastdetr::sigmoid_loss {
namespace {

// log(1 + x) for x in [0, 1], as 2 atanh(s) with s = x / (2 + x), which is at most 1/3.
FASTDETR_INLINE Floats log_one_plus(Floats x) {
  const Floats s = x / (2 + x);
  Floats series = {};
#pragma GCC unroll 7
  for (int power = 13; power > 0; power -= 2) series = 1.0f / power + series * (s * s);
  return 2 * s * series;
}

struct Scored {
  Floats loss, slope;
};

FASTDETR_INLINE Scored score_vector(const Negatives& negatives, Floats x) {
  const Floats zero = {};
  const Floats tail = exp_nonpositive(x > 0 ? -x : x);
  const Floats log_tail = log_one_plus(tail);
  const Floats larger = 1 / (1 + tail);
  const Floats p = x > 0 ? larger : tail * larger;
  const Floats not_p = x > 0 ? tail * larger : larger;
  const Floats softplus = (x > 0 ? x : zero) + log_tail;
  const Floats log_p = (x > 0 ? zero : x) - log_tail;
  const Floats focus = negatives.weight * exp_nonpositive(negatives.gamma * log_p);
  const float growth = negatives.focus_is_constant ? 0 : negatives.gamma;
  return {focus * softplus, focus * (p + growth * not_p * softplus)};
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
