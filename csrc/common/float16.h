// The narrow storage types, and conversions in plain C++ that round to nearest even as torch does.
#pragma once

#include <cstdint>
#include <cstring>

// Static, so that the linker cannot swap in a copy compiled for another instruction set.
#if defined(__CUDACC__)
#define DITFUSE_INLINE static inline __host__ __device__
#elif defined(__HIP__)  // Where those two words come from a header that may not have been read yet.
#define DITFUSE_INLINE static inline __attribute__((host)) __attribute__((device))
#else
#define DITFUSE_INLINE static inline
#endif

namespace ditfuse {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// e4m3, with no infinities
struct Float8 {
  uint8_t bits;
};

constexpr float kLargestFloat8 = 448, kLargestInt8 = 127;
// Of a row of 8-bit values, so that a row of zeros can be divided by its scale.
constexpr float kSmallestScale = 1e-30f;

template <class To, class From>
DITFUSE_INLINE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

DITFUSE_INLINE float widen(float x) { return x; }

DITFUSE_INLINE float widen(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

DITFUSE_INLINE float widen(Half x) {
  const uint32_t sign = (x.bits & 0x8000u) << 16, magnitude = x.bits & 0x7fffu;
  const uint32_t subnormal = bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
  const uint32_t exponent_shift = magnitude >= 0x7c00u ? 255 - 31 : 127 - 15;
  return bit_cast<float>(sign | (magnitude < 0x400u ? subnormal : (magnitude << 13) + (exponent_shift << 23)));
}

DITFUSE_INLINE void narrow(float x, float* to) { *to = x; }

DITFUSE_INLINE void narrow(float x, BFloat16* to) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  to->bits = x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

DITFUSE_INLINE void narrow(float x, Half* to) {
  const uint32_t sign = bit_cast<uint32_t>(x) >> 16 & 0x8000u, magnitude = bit_cast<uint32_t>(x) & 0x7fffffffu;
  const float absolute = bit_cast<float>(magnitude);
  // Floats in [0.5, 1) are 2^-24 apart, as subnormal halves are, so this addition does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(absolute + 0.5f) - bit_cast<uint32_t>(0.5f);
  const uint32_t normal = (magnitude - ((127u - 15) << 23) + 0xfffu + (magnitude >> 13 & 1)) >> 13;
  const uint32_t finite = absolute < 0x1p-14f ? subnormal : normal;
  to->bits = sign | (x != x ? 0x7e00u : absolute >= 65520.0f ? 0x7c00u : finite);
}

// For x that is NaN, or rounds to at most kLargestFloat8.
DITFUSE_INLINE void narrow(float x, Float8* to) {
  const uint32_t sign = bit_cast<uint32_t>(x) >> 24 & 0x80u, magnitude = bit_cast<uint32_t>(x) & 0x7fffffffu;
  const uint32_t smallest = 127 - 6, exponent = magnitude >> 23 < smallest ? smallest : magnitude >> 23;
  // Floats near this are as far apart as fp8 values near x, so adding it does the rounding.
  const uint32_t magic = (exponent + 20) << 23;
  const uint32_t steps = bit_cast<uint32_t>(bit_cast<float>(magnitude) + bit_cast<float>(magic)) - magic;
  to->bits = x != x ? 0x7fu : sign | (((exponent - smallest) << 3) + steps);
}

// Floats of this size are whole numbers, so adding it rounds, and leaves the integer in the low bits.
constexpr float kRoundingMagic = 0x1.8p23f;

DITFUSE_INLINE void narrow(float x, int8_t* to) { *to = static_cast<int8_t>(bit_cast<uint32_t>(x + kRoundingMagic)); }

// The first in the lowest byte.
DITFUSE_INLINE uint32_t narrow_four(float a, float b, float c, float d) {
  Float8 bytes[4];
  narrow(a, bytes), narrow(b, bytes + 1), narrow(c, bytes + 2), narrow(d, bytes + 3);
  return bytes[0].bits | bytes[1].bits << 8 | bytes[2].bits << 16 | uint32_t{bytes[3].bits} << 24;
}

}  // namespace ditfuse
