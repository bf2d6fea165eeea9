// Sixteen floats in an AVX-512 register. simd_portable.h describes the interface.
#pragma once

#include <immintrin.h>

#include "common/float16.h"

namespace ditfuse::DITFUSE_ISA {

using Vec = __m512;
constexpr int kLanes = 16, kStripeVectors = 4;

inline Vec splat(float x) { return _mm512_set1_ps(x); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline float sum(Vec v) { return _mm512_reduce_add_ps(v); }
inline Vec swap_pairs(Vec v) { return _mm512_permute_ps(v, 0xb1); }
inline Vec at_least(Vec v, Vec limit) { return _mm512_max_ps(limit, v); }
inline Vec at_most(Vec v, Vec limit) { return _mm512_min_ps(limit, v); }
inline Vec low_bits_as_exponent(Vec v) { return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(v), 23)); }

inline __m512i lane_numbers() { return _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15); }
inline Vec exchange(Vec v, int mask) { return _mm512_permutexvar_ps(lane_numbers() ^ _mm512_set1_epi32(mask), v); }

inline Vec in_order(Vec v) {
  asm volatile("" : "+v"(v));
  return v;
}

#ifdef __AVX512VNNI__
constexpr int kIntegersPerWord = 4;
inline Vec dot_bytes(Vec a, Vec b, Vec sum) { return (Vec)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b); }
inline Vec dot_shorts(Vec a, Vec b, Vec sum) { return (Vec)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b); }
#else
constexpr int kIntegersPerWord = 2;
inline Vec dot_shorts(Vec a, Vec b, Vec sum) {
  asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(_mm512_madd_epi16((__m512i)a, (__m512i)b)));  // as in simd_avx2.h
  return sum;
}
#endif

inline Vec low_halves(Vec first, Vec second) {
  return (Vec)_mm512_mask_blend_epi16(0xaaaaaaaa, (__m512i)first, _mm512_slli_epi32((__m512i)second, 16));
}

inline Vec add_integers(Vec a, Vec b) { return (Vec)_mm512_add_epi32((__m512i)a, (__m512i)b); }
inline Vec difference_of_integers(Vec a, Vec b) { return _mm512_cvtepi32_ps(_mm512_sub_epi32((__m512i)a, (__m512i)b)); }

#ifdef __AVX512BF16__
// Each lane holds both inputs' lanes as bf16.
inline Vec paired(Vec first, Vec second) {
  const __m512i lanes = lane_numbers();
  const __m512i order = _mm512_or_si512(lanes, _mm512_slli_epi32(_mm512_add_epi32(lanes, _mm512_set1_epi32(16)), 16));
  return _mm512_castsi512_ps(_mm512_permutexvar_epi16(order, (__m512i)_mm512_cvtne2ps_pbh(second, first)));
}

inline Vec dot_pairs(Vec a, Vec b, Vec sum) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
#endif

inline __m256i load_bits(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }
inline void store_bits(void* to, __m256i bits) { _mm256_storeu_si256(static_cast<__m256i*>(to), bits); }

inline Vec load(const float* from) { return _mm512_loadu_ps(from); }
inline Vec load(const Half* from) { return _mm512_cvtph_ps(load_bits(from)); }
inline Vec load(const BFloat16* from) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_bits(from)), 16));
}

inline void store(float* to, Vec v) { _mm512_storeu_ps(to, v); }
inline void store(Half* to, Vec v) { store_bits(to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

inline void store(int8_t* to, Vec v) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(v)));
}

inline void store(BFloat16* to, Vec v) {
#ifdef __AVX512BF16__
  // This instruction flushes subnormals to zero, so they go the long way and results stay the same on any processor.
  constexpr int kSubnormal = 0x20;
  if (__builtin_expect(!_mm512_fpclass_ps_mask(v, kSubnormal), 1))
    return store_bits(to, (__m256i)_mm512_cvtneps_pbh(v));
#endif
  const __m512i bits = _mm512_castps_si512(v);
  const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
  const __m512i half_up = _mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff));
  const __mmask16 is_number = _mm512_cmp_ps_mask(v, v, _CMP_ORD_Q);
  const __m512i rounded = _mm512_mask_add_epi32(_mm512_set1_epi32(0x7fc00000), is_number, half_up, odd);
  store_bits(to, _mm512_cvtepi32_epi16(_mm512_srli_epi32(rounded, 16)));
}

}  // namespace ditfuse::DITFUSE_ISA
