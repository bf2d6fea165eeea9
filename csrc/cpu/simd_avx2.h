// Eight floats in an AVX2 register. simd_portable.h describes the interface.
#pragma once

#include <immintrin.h>

#include "common/float16.h"

namespace ditfuse::DITFUSE_ISA {

using Vec = __m256;
constexpr int kLanes = 8, kStripeVectors = 3;

inline Vec splat(float x) { return _mm256_set1_ps(x); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec swap_pairs(Vec v) { return _mm256_permute_ps(v, 0xb1); }
inline Vec at_least(Vec v, Vec limit) { return _mm256_max_ps(limit, v); }
inline Vec at_most(Vec v, Vec limit) { return _mm256_min_ps(limit, v); }
inline Vec low_bits_as_exponent(Vec v) { return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(v), 23)); }

inline Vec exchange(Vec v, int mask) {
  return _mm256_permutevar8x32_ps(v, _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7) ^ _mm256_set1_epi32(mask));
}

inline Vec in_order(Vec v) {
  asm volatile("" : "+x"(v));
  return v;
}

#ifdef __AVXVNNI__
constexpr int kIntegersPerWord = 4;
inline Vec dot_bytes(Vec a, Vec b, Vec sum) {
  return (Vec)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
}
inline Vec dot_shorts(Vec a, Vec b, Vec sum) {
  return (Vec)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
}
#else
constexpr int kIntegersPerWord = 2;
// Given the intrinsic, GCC adds into the product's register, and moves the sum back at every step.
inline Vec dot_shorts(Vec a, Vec b, Vec sum) {
  asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)a, (__m256i)b)));
  return sum;
}
#endif

inline Vec low_halves(Vec first, Vec second) {
  return (Vec)_mm256_blend_epi16((__m256i)first, _mm256_slli_epi32((__m256i)second, 16), 0xaa);
}

inline Vec add_integers(Vec a, Vec b) { return (Vec)_mm256_add_epi32((__m256i)a, (__m256i)b); }
inline Vec difference_of_integers(Vec a, Vec b) { return _mm256_cvtepi32_ps(_mm256_sub_epi32((__m256i)a, (__m256i)b)); }

inline float sum(Vec v) {
  const __m128 four = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
  const __m128 two = four + _mm_movehl_ps(four, four);
  return two[0] + two[1];
}

inline __m128i load_bits(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
inline void store_bits(void* to, __m128i bits) { _mm_storeu_si128(static_cast<__m128i*>(to), bits); }

inline Vec load(const float* from) { return _mm256_loadu_ps(from); }
inline Vec load(const Half* from) { return _mm256_cvtph_ps(load_bits(from)); }
inline Vec load(const BFloat16* from) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_bits(from)), 16));
}

inline void store(float* to, Vec v) { _mm256_storeu_ps(to, v); }
inline void store(Half* to, Vec v) { store_bits(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

inline void store(int8_t* to, Vec v) {
  const __m256i whole = _mm256_cvtps_epi32(v);
  const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packs_epi16(halves, halves));
}

inline void store(BFloat16* to, Vec v) {
  const __m256i bits = _mm256_castps_si256(v);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i rounded = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
  // The comparison sets every bit of a NaN's lane, which is still a NaN.
  const __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(v, v, _CMP_UNORD_Q));
  const __m256i high = _mm256_srli_epi32(_mm256_or_si256(rounded, is_nan), 16);
  store_bits(to, _mm_packus_epi32(_mm256_castsi256_si128(high), _mm256_extracti128_si256(high, 1)));
}

}  // namespace ditfuse::DITFUSE_ISA
