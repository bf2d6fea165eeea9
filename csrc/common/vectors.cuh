// N neighbouring elements as one unit: 8 where everything is aligned to 16 bytes, else 1.
#pragma once

#include <type_traits>

#include "common/addressing.h"
#include "common/intrinsics.cuh"

namespace ditfuse::gpu {

constexpr int kWide = 8;

template <int N>
struct Floats {
  float at[N];
};

// As it lies in memory. Loading is kept apart from widening so that several loads can be in flight at once.
template <class T, int N>
struct Stored {
  static constexpr int kChunks = N * sizeof(T) / 16;
  uint4 chunks[kChunks];
};

template <class T>
struct Stored<T, 1> {
  T value;
};

DITFUSE_DEVICE float to_float(float x) { return x; }
DITFUSE_DEVICE float to_float(BFloat16 x) { return widen(x); }

template <int N, class T>
DITFUSE_DEVICE Stored<T, N> load(const T* from) {
  if constexpr (N == 1) {
    return {*from};
  } else {
    Stored<T, N> stored;
#pragma unroll
    for (int i = 0; i < Stored<T, N>::kChunks; ++i) stored.chunks[i] = reinterpret_cast<const uint4*>(from)[i];
    return stored;
  }
}

template <class T, int N>
DITFUSE_DEVICE void store(T* to, const Stored<T, N>& stored) {
  if constexpr (N == 1) {
    *to = stored.value;
  } else {
#pragma unroll
    for (int i = 0; i < Stored<T, N>::kChunks; ++i) reinterpret_cast<uint4*>(to)[i] = stored.chunks[i];
  }
}

template <class T, int N>
DITFUSE_DEVICE Floats<N> widened(const Stored<T, N>& stored) {
  Floats<N> floats;
  if constexpr (N == 1) {
    floats.at[0] = to_float(stored.value);
  } else {
#pragma unroll
    for (int i = 0; i < Stored<T, N>::kChunks; ++i) {
      const uint32_t words[] = {stored.chunks[i].x, stored.chunks[i].y, stored.chunks[i].z, stored.chunks[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if constexpr (sizeof(T) == 4) {
          floats.at[4 * i + j] = bit_cast<float>(words[j]);
        } else if constexpr (std::is_same_v<T, BFloat16>) {  // Spelt out, it is one instruction for each.
          floats.at[8 * i + 2 * j] = bit_cast<float>(words[j] << 16);
          floats.at[8 * i + 2 * j + 1] = bit_cast<float>(words[j] & 0xffff0000u);
        } else {
          floats.at[8 * i + 2 * j] = to_float(T{static_cast<uint16_t>(words[j])});
          floats.at[8 * i + 2 * j + 1] = to_float(T{static_cast<uint16_t>(words[j] >> 16)});
        }
      }
    }
  }
  return floats;
}

template <class T>
DITFUSE_DEVICE uint32_t word_of(const float* values, int word) {
  if constexpr (sizeof(T) == 4) {
    return bit_cast<uint32_t>(values[word]);
  } else {
    return pack(values[2 * word], values[2 * word + 1], T{});
  }
}

template <class T, int N>
DITFUSE_DEVICE Stored<T, N> rounded(const Floats<N>& floats) {
  Stored<T, N> stored;
  if constexpr (N == 1 && sizeof(T) == 4) {
    stored.value = floats.at[0];
  } else if constexpr (N == 1) {
    stored.value.bits = pack(floats.at[0], 0, T{});
  } else {
#pragma unroll
    for (int i = 0; i < Stored<T, N>::kChunks; ++i) {
      const float* v = floats.at;
      stored.chunks[i] = make_uint4(word_of<T>(v, 4 * i), word_of<T>(v, 4 * i + 1), word_of<T>(v, 4 * i + 2),
                                    word_of<T>(v, 4 * i + 3));
    }
  }
  return stored;
}

DITFUSE_DEVICE float silu(float x) { return x * fast_inverse(1 + fast_exp2(x * -kLog2E)); }

DITFUSE_DEVICE float gelu(float x) {
  return x * fast_inverse(1 + fast_exp2(x * (kGeluLinear * -kLog2E + kGeluCubic * -kLog2E * (x * x))));
}

// As in cpu/exponential.h. A NaN fails the comparison, and so stays.
DITFUSE_DEVICE float exact_gelu(float x) {
  constexpr float kTail[] = DITFUSE_NORMAL_TAIL;
  const float a = fminf(fabsf(x), kTailEnd);
  float p = kTail[0];
#pragma unroll
  for (unsigned i = 1; i < sizeof(kTail) / sizeof(float); ++i) p = p * a + kTail[i];
  return (x < 0 ? 0 : x) - a * fast_exp2(p * a - 1);
}

// For weights and tables, which are small and cached, so their dtype is not worth a kernel of its own.
template <int N>
DITFUSE_DEVICE Floats<N> load_any(const char* row, DType dtype, int64_t column) {
  if (dtype == DType::f32) return widened(load<N>(reinterpret_cast<const float*>(row) + column));
  if (dtype == DType::f16) return widened(load<N>(reinterpret_cast<const Half*>(row) + column));
  return widened(load<N>(reinterpret_cast<const BFloat16*>(row) + column));
}

// Whether every row of a view with this many axes starts on a 16-byte boundary. True of an absent view.
static inline bool rows_aligned(const View& view, int axes) {
  uintptr_t bits = reinterpret_cast<uintptr_t>(view.data);
  for (int axis = 0; axis < axes - 1; ++axis) bits |= view.stride[axis];
  return bits % 16 == 0;
}

}  // namespace ditfuse::gpu
