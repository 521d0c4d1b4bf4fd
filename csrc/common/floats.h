// Arithmetic on a vector of floats that the compiler's operators do not give.
#pragma once

#include <cstdint>
#include <utility>

#include "common/vector.h"

namespace fastdetr {
namespace {

using Floats = Vector<float>;
using Ints = Vector<int32_t>;
constexpr int kLanes = kVectorBytes / sizeof(float);

FASTDETR_INLINE Floats splat(float value) { return value - Floats{}; }

// NaN becomes `low`.
FASTDETR_INLINE Floats clamp(Floats x, float low, float high) {
  const Floats raised = x > low ? x : splat(low);
  return raised < high ? raised : splat(high);
}

// `x` must fit in an int.
FASTDETR_INLINE Ints floor_to_int(Floats x) {
  const Ints truncated = __builtin_convertvector(x, Ints);
  return __builtin_convertvector(truncated, Floats) > x ? truncated - 1 : truncated;
}

// exp(x) for x <= 0, as 2^n exp(r) with a Taylor series for the small r. NaN stays NaN.
FASTDETR_INLINE Floats exp_nonpositive(Floats x) {
  constexpr float kUnderflow = -87;
  constexpr float kLog2E = 1.44269504f;
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;  // n * kLn2High is exact
  const Ints power = floor_to_int(clamp(x, kUnderflow, 0) * kLog2E + 0.5f);
  const Floats n = __builtin_convertvector(power, Floats);
  const Floats r = x - n * kLn2High - n * kLn2Low;
  Floats series = splat(1);
#pragma GCC unroll 7
  for (int term = 7; term > 0; --term) series = 1 + series * (r * (1.0f / term));
  const Floats two_to_n = reinterpret_cast<Floats>((power + 127) << 23);
  return x < kUnderflow ? Floats{} : series * two_to_n;
}

template <int First, int... Lane>
FASTDETR_INLINE Floats every_other(Floats low, Floats high, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(low, high, (First + 2 * Lane)...);
#else
  return __builtin_shuffle(low, high, Ints{(First + 2 * Lane)...});
#endif
}

// The even (First = 0) or odd (1) lanes of `low`, then those of `high`.
template <int First>
FASTDETR_INLINE Floats every_other(Floats low, Floats high) {
  return every_other<First>(low, high, std::make_integer_sequence<int, kLanes>{});
}

// Lane i of the result is the sum of vectors[i], of kLanes vectors. This shares the shuffles among the sums.
template <int Count = kLanes>
FASTDETR_INLINE Floats sum_each(const Floats* vectors) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    const Floats low = sum_each<Count / 2>(vectors);
    const Floats high = sum_each<Count / 2>(vectors + Count / 2);
    return every_other<0>(low, high) + every_other<1>(low, high);
  }
}

// Of kLanes vectors, in place.
FASTDETR_INLINE void transpose(Floats* rows) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Floats shuffled[kLanes];
#pragma GCC unroll 8
    for (int pair = 0; pair < kLanes / 2; ++pair) {
      shuffled[pair] = every_other<0>(rows[2 * pair], rows[2 * pair + 1]);
      shuffled[pair + kLanes / 2] = every_other<1>(rows[2 * pair], rows[2 * pair + 1]);
    }
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) rows[row] = shuffled[row];
  }
}

}  // namespace
}  // namespace fastdetr
