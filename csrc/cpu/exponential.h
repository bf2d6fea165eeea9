// The exponential and the activations made of it, good to about one unit in fp32's last place.
#pragma once

#include "cpu/rows.h"

namespace ditfuse::DITFUSE_ISA {

// Zero below 2^-126, infinite from 2^127.5, and NaN for NaN.
inline Vec power_of_two(Vec x) {
  x = at_most(at_least(x, splat(-127)), splat(128));
  // Floats of this size are whole numbers, so adding it rounds x, and leaves the biased exponent in the low bits.
  const Vec magic = splat(0x1.8p23f + 127), rounded = x + magic, f = x - (rounded - magic);
  Vec p = fma(splat(0.00132647271f), f, splat(0.00967151265f));
  p = fma(p, f, splat(0.0555073374f));
  p = fma(p, f, splat(0.240222421f));
  p = fma(p, f, splat(0.693146978f));
  return fma(p, f, splat(1)) * low_bits_as_exponent(rounded);
}

inline Vec silu(Vec x) { return x / (splat(1) + power_of_two(x * splat(-kLog2E))); }

inline Vec gelu(Vec x) {
  const Vec slope = fma(x * x, splat(-kGeluCubic * kLog2E), splat(-kGeluLinear * kLog2E));
  return x / (splat(1) + power_of_two(x * slope));
}

// x times the normal distribution up to x. Going by the tail, nothing cancels as it does in 1 + erf.
inline Vec exact_gelu(Vec x) {
  constexpr float kTail[] = DITFUSE_NORMAL_TAIL;
  const Vec a = at_most(at_least(x, splat(0) - x), splat(kTailEnd));
  Vec p = splat(kTail[0]);
#pragma GCC unroll 16
  for (size_t i = 1; i < sizeof(kTail) / sizeof(float); ++i) p = fma(p, a, splat(kTail[i]));
  return at_least(x, splat(0)) - a * power_of_two(fma(p, a, splat(-1)));
}

}  // namespace ditfuse::DITFUSE_ISA
