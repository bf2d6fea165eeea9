// Writing a row as fp8, or as rotated int8, with a scale. ops/_fp8.py and ops/_int8.py define the formats.
#pragma once

#include "common/reductions.cuh"
#include "common/vectors.cuh"

namespace ditfuse::gpu {

// A rotation needs whole vectors.
constexpr int narrowest(DType out) { return out == DType::i8 ? kWide : 1; }

// The value `distance` columns away, where neighbouring lanes hold neighbouring vectors.
DITFUSE_DEVICE float partner(const Floats<kWide>& x, int i, int distance) {
  return distance < kWide ? x.at[i ^ distance] : shuffle_xor(x.at[i], distance / kWide);
}

// By the regular Hadamard matrix, without its normalisation. Each factor gives y[i] = the sum of four - 2 x[3 - i].
// Every lane must call it.
DITFUSE_DEVICE void rotate(Floats<kWide>& x, int group) {
#pragma unroll
  for (int power = 0; power < 4; ++power) {
    const int step = 1 << 2 * power;
    if (step >= group) continue;  // With a break, Clang would not unroll the loop, and x would leave the registers.
    Floats<kWide> difference, sum;
#pragma unroll
    for (int i = 0; i < kWide; ++i) {
      const float other = partner(x, i, step);
      sum.at[i] = x.at[i] + other, difference.at[i] = x.at[i] - other;
    }
#pragma unroll
    for (int i = 0; i < kWide; ++i) x.at[i] = sum.at[i] + partner(difference, i, 2 * step);
  }
}

struct Scaling {
  float scale;   // as it is stored
  float factor;  // from what `rotate` left to the stored values
};

// From a row's largest magnitude after `rotate`, which may be NaN.
template <DType kOut>
DITFUSE_DEVICE Scaling scaling_for(float largest, int group) {
  const float shrink = group == 256 ? 0.0625f : group == 64 ? 0.125f : group == 16 ? 0.25f : group == 4 ? 0.5f : 1;
  constexpr float kInverse = 1 / (kOut == DType::i8 ? kLargestInt8 : kLargestFloat8);
  const float scale = largest < INFINITY ? fmaxf(largest * (shrink * kInverse), kSmallestScale) : NAN;
  return {scale, fast_inverse(scale) * shrink};
}

template <DType kOut>
DITFUSE_DEVICE uint2 as_bytes(const Floats<kWide>& floats, float factor) {
  const auto word = [&](const float* v) {
    if constexpr (kOut == DType::i8) {
      // With 128 added, no byte borrows from the next, so they can be shifted and added in one instruction each.
      // The magic's own bits come to 0x8b40 << 16 in that sum, which the third takes away.
      const auto byte = [&](int i) {
        return bit_cast<uint32_t>(v[i] * factor + (kRoundingMagic + 128 - 0x8b40 * (i == 2))) << 8 * i;
      };
      return (byte(0) + byte(1) + byte(2) + byte(3)) ^ 0x80808080;
    } else {
      return pack_fp8(v[0] * factor, v[1] * factor, v[2] * factor, v[3] * factor);
    }
  };
  return {word(floats.at), word(floats.at + 4)};
}

// For a block that has one row of any width, whose N columns from `column` on are result(column). It is computed twice,
// first to find its largest value, since holding it would take too many registers. The second time it is in the cache.
template <DType kOut, int N, class Result>
DITFUSE_DEVICE void write_quantized(Result result, int64_t width, int group, char* out, float* out_scale) {
  const auto for_results = [&](auto body) {
#pragma unroll 1
    for (int64_t first = 0; first < width; first += blockDim.x * N) {
      const int64_t column = first + threadIdx.x * N;
      Floats<N> y = {};
      if (column < width) y = result(column);
      if constexpr (kOut == DType::i8) rotate(y, group);
      if (column < width) body(y, column);
    }
  };
  float largest = 0;
  for_results([&](const Floats<N>& y, int64_t) {
#pragma unroll
    for (float value : y.at) largest = larger_magnitude(largest, value);
  });
  const Scaling scaling = scaling_for<kOut>(block_magnitude(largest), kOut == DType::i8 ? group : 1);
  if (threadIdx.x == 0) *out_scale = scaling.scale;
  for_results([&](const Floats<N>& y, int64_t column) {
    if constexpr (N == 1) {
      out[column] = pack_fp8(y.at[0] * scaling.factor, 0, 0, 0);
    } else {
      *reinterpret_cast<uint2*>(out + column) = as_bytes<kOut>(y, scaling.factor);
    }
  });
}

}  // namespace ditfuse::gpu
