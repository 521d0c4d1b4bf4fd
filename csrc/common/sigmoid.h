// The sigmoid and logarithms of a vector of floats.
#pragma once

#include "common/floats.h"

namespace fastdetr {
namespace {

// log(1 + x) for x in [0, 1], as 2 atanh(s) with s = x / (2 + x), which is at most 1/3.
FASTDETR_INLINE Floats log_one_plus(Floats x) {
  const Floats s = x / (2 + x);
  Floats series = {};
#pragma GCC unroll 7
  for (int power = 13; power > 0; power -= 2) series = 1.0f / power + series * (s * s);
  return 2 * s * series;
}

// log(x) for a positive, normal x = 2^exponent * mantissa.
FASTDETR_INLINE Floats log_positive(Floats x) {
  constexpr float kLn2 = 0.693147181f;
  const Ints bits = reinterpret_cast<Ints>(x);
  const Floats exponent = __builtin_convertvector((bits >> 23) - 127, Floats);
  const Floats mantissa = reinterpret_cast<Floats>((bits & 0x7fffff) | (127 << 23));
  return exponent * kLn2 + log_one_plus(mantissa - 1);
}

struct Sigmoid {
  Floats p, not_p, log_p, log_not_p;
};

// Each result keeps its relative precision, however far x is from zero.
FASTDETR_INLINE Sigmoid sigmoid(Floats x) {
  const Floats zero = {};
  const auto is_positive = x > 0;
  const Floats tail = exp_nonpositive(is_positive ? -x : x);
  const Floats log_tail = log_one_plus(tail);
  const Floats larger = 1 / (1 + tail);
  const Floats smaller = tail * larger;
  return {is_positive ? larger : smaller, is_positive ? smaller : larger, (is_positive ? zero : x) - log_tail,
          (is_positive ? -x : zero) - log_tail};
}

}  // namespace
}  // namespace fastdetr
