// The innermost loop of every product: a few rows by a few vectors of sums, which stay in registers.
#pragma once

#include "cpu/rows.h"

namespace ditfuse::DITFUSE_ISA {

inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t rounded_up(int64_t n, int64_t unit) { return (n + unit - 1) / unit * unit; }

// What a 32-bit word holds: one float, or several neighbours along the summed axis, which one instruction multiplies.
enum class Word { single, bf16_pair, int16_pair, int8_four };
constexpr Word kInt8Word = kIntegersPerWord == 4 ? Word::int8_four : Word::int16_pair;

// Each is defined, and called, only where there is an instruction for it.
Vec dot_bytes(Vec a, Vec b, Vec sum);
#ifndef __AVX512BF16__
Vec paired(Vec first, Vec second);
Vec dot_pairs(Vec a, Vec b, Vec sum);
#endif

template <Word kWord>
inline Vec add_product(Vec left, Vec right, Vec sum) {
  if constexpr (kWord == Word::int8_four) {
    return dot_bytes(left, right, sum);
  } else if constexpr (kWord == Word::int16_pair) {
    return dot_shorts(left, right, sum);
  } else if constexpr (kWord == Word::bf16_pair) {
    return dot_pairs(left, right, sum);
  } else {
    return fma(left, right, sum);
  }
}

// Calls finish(row, vector, sum over i of left[row * row_step + i * step] * right[i][vector]).
// It stays out of line, where nothing else competes for its registers.
template <Word kWord, int kRows, int N, class Finish>
[[gnu::noinline]] void multiply(const float* left, int64_t row_step, int64_t step, const float* right, int64_t depth,
                                Finish finish) {
  Vec sums[kRows][N] = {};
#pragma GCC unroll 2
  for (int64_t i = 0; i < depth; ++i, left += step, right += N * kLanes) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const Vec factor = splat(left[row * row_step]);
#pragma GCC unroll 4
      for (int n = 0; n < N; ++n)
        sums[row][n] = in_order(add_product<kWord>(factor, load(right + n * kLanes), sums[row][n]));
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int n = 0; n < N; ++n) finish(row, n, in_order(sums[row][n]));
  }
}

// VNNI multiplies four unsigned bytes by four signed ones, so left operands have 128 added. Without it a word holds two
// 16-bit integers, whose products cannot saturate as those of bytes would.
constexpr uint8_t kLeftOffset = kIntegersPerWord == 4 ? 128 : 0;

inline int64_t words_for(int64_t integers) { return (integers + kIntegersPerWord - 1) / kIntegersPerWord; }

template <bool kIsLeft>
inline void as_words(const int8_t* __restrict from, int64_t count, float* to) {
  to[words_for(count) - 1] = 0;
  uint8_t* __restrict bytes = reinterpret_cast<uint8_t*>(to);
  for (int64_t i = 0; i < count; ++i) {
    if constexpr (kIntegersPerWord == 4) {
      bytes[i] = from[i] ^ (kIsLeft ? kLeftOffset : 0);
    } else {
      const int16_t wide = from[i];
      memcpy(bytes + 2 * i, &wide, 2);
    }
  }
}

// What that offset adds to each sum with this vector of right operands.
inline Vec offset_of(const float* right, int64_t step, int64_t depth) {
  Vec sum = splat(0);
  const Vec zeros = splat(bit_cast<float>(0x01010101u * kLeftOffset));
  for (int64_t i = 0; kLeftOffset && i < depth; ++i) sum = add_product<kInt8Word>(zeros, load(right + i * step), sum);
  return sum;
}

}  // namespace ditfuse::DITFUSE_ISA
