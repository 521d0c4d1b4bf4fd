// One image of one layer, with a query in each lane of a vector. Built once per instruction set.
#include "common/sigmoid.h"
#include "match_cost/costs.h"

namespace fastdetr::match_cost {
namespace {

constexpr float kEmptyArea = 1e-18f;  // as in fastdetr/reference/box_iou.py

FASTDETR_INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
FASTDETR_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
FASTDETR_INLINE Floats positive_part(Floats x) { return larger(x, Floats{}); }
FASTDETR_INLINE Floats absolute(Floats x) { return x < 0 ? -x : x; }

// Number `column` of each of `size` rows. Spare lanes hold zero.
FASTDETR_INLINE Floats read_column(const float* rows, int64_t row_length, int64_t column, int size) {
  Floats values = {};
  for (int lane = 0; lane < size; ++lane) values[lane] = rows[lane * row_length + column];
  return values;
}

struct Corners {
  Floats x1, y1, x2, y2;

  FASTDETR_INLINE explicit Corners(const Floats* centre_and_size) {
    const Floats half_width = 0.5f * positive_part(centre_and_size[2]);
    const Floats half_height = 0.5f * positive_part(centre_and_size[3]);
    x1 = centre_and_size[0] - half_width;
    y1 = centre_and_size[1] - half_height;
    x2 = centre_and_size[0] + half_width;
    y2 = centre_and_size[1] + half_height;
  }

  FASTDETR_INLINE Floats area() const { return (x2 - x1) * (y2 - y1); }
};

FASTDETR_INLINE Floats giou(const Corners& a, const Corners& b, float eps) {
  const auto divisor = [eps](Floats area) { return area + eps > kEmptyArea ? area + eps : splat(1); };
  const Floats shared_width = positive_part(smaller(a.x2, b.x2) - larger(a.x1, b.x1));
  const Floats shared_height = positive_part(smaller(a.y2, b.y2) - larger(a.y1, b.y1));
  const Floats intersection = shared_width * shared_height;
  const Floats both = a.area() + b.area() - intersection;
  const Floats hull = (larger(a.x2, b.x2) - smaller(a.x1, b.x1)) * (larger(a.y2, b.y2) - smaller(a.y1, b.y1));
  return intersection / divisor(both) - (hull - both) / divisor(hull);
}

FASTDETR_INLINE Floats focal_cost(Floats logits, float alpha, float gamma) {
  const Sigmoid s = sigmoid(logits);
  const Floats loss_as_positive = -alpha * exp_nonpositive(gamma * s.log_not_p) * log_positive(s.p + 1e-8f);
  const Floats loss_as_negative = (alpha - 1) * exp_nonpositive(gamma * s.log_p) * log_positive(s.not_p + 1e-8f);
  return loss_as_positive - loss_as_negative;
}

// For each of `size` rows of logits, the highest and the sum of exp(logit - highest).
struct Softmax {
  Floats highest = {}, total = splat(1);

  Softmax() = default;

  Softmax(const float* rows, int64_t classes, int size) {
    Floats sums[kLanes] = {};
    for (int lane = 0; lane < size; ++lane) {
      const float* row = rows + lane * classes;
      const int64_t whole = classes / kLanes * kLanes;
      Floats rest = splat(-__builtin_inff());
      for (int64_t column = whole; column < classes; ++column) rest[column - whole] = row[column];

      Floats top = rest;
      for (int64_t column = 0; column < whole; column += kLanes) top = larger(top, load<kLanes>(row + column));
      float best = top[0];
      for (int other = 1; other < kLanes; ++other) best = top[other] > best ? top[other] : best;
      highest[lane] = best;

      sums[lane] = exp_nonpositive(rest - best);
      for (int64_t column = 0; column < whole; column += kLanes) {
        sums[lane] += exp_nonpositive(load<kLanes>(row + column) - best);
      }
    }
    total = sum_each(sums);
  }

  FASTDETR_INLINE Floats probabilities(Floats logits) const { return exp_nonpositive(logits - highest) / total; }
};

}  // namespace

template <>
void fill_problem<kInstructionSet>(const Costs& costs, int64_t problem) {
  const int64_t image = problem % costs.images;
  const int64_t count = costs.counts[image] < costs.capacity ? costs.counts[image] : costs.capacity;
  float* problem_cost = costs.cost + problem * costs.capacity * costs.queries;
  __builtin_memset(problem_cost, 0, costs.capacity * costs.queries * sizeof(float));

  for (int64_t first = 0; first < costs.queries && count > 0; first += kLanes) {
    const int size = costs.queries - first < kLanes ? costs.queries - first : kLanes;
    const int64_t first_row = problem * costs.queries + first;
    const float* logits = costs.logits + first_row * costs.classes;
    const Softmax softmax = costs.focal ? Softmax() : Softmax(logits, costs.classes, size);
    Floats predicted[4];
    for (int axis = 0; axis < 4; ++axis) predicted[axis] = read_column(costs.coords + first_row * 4, 4, axis, size);
    const Corners predicted_corners(predicted);

    for (int64_t target = 0; target < count; ++target) {
      const int64_t slot = image * costs.capacity + target;
      const int64_t label = costs.labels[slot];
      const bool is_known = label >= 0 && label < costs.classes;
      const Floats logit = is_known ? read_column(logits, costs.classes, label, size) : splat(__builtin_nanf(""));
      const Floats class_cost = costs.focal ? focal_cost(logit, costs.alpha, costs.gamma) : -softmax.probabilities(logit);

      Floats truth[4];
      Floats l1 = {};
      for (int axis = 0; axis < 4; ++axis) {
        truth[axis] = splat(costs.target_coords[slot * 4 + axis]);
        l1 += absolute(predicted[axis] - truth[axis]);
      }
      Floats cost = costs.cost_class * class_cost + costs.cost_l1 * l1;
      if (costs.cost_giou != 0) cost -= costs.cost_giou * giou(predicted_corners, Corners(truth), costs.iou_eps);
      __builtin_memcpy(problem_cost + target * costs.queries + first, &cost, size * sizeof(float));
    }
  }
}

}  // namespace fastdetr::match_cost
