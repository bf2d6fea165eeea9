// A vector of floats in plain C++, for any processor. Each simd_*.h offers these same names.
#pragma once

#include "common/float16.h"

namespace ditfuse::portable {

constexpr int kLanes = 8;
// How many vectors of queries attention multiplies at once, which depends on the number of registers.
constexpr int kStripeVectors = 1;

struct Vec {
  float lane[kLanes];
};

template <class Lane>
inline Vec from_lanes(Lane lane_at) {
  Vec v;
  for (int i = 0; i < kLanes; ++i) v.lane[i] = lane_at(i);
  return v;
}

inline Vec splat(float x) {
  return from_lanes([&](int) { return x; });
}
inline Vec operator+(Vec a, Vec b) {
  return from_lanes([&](int i) { return a.lane[i] + b.lane[i]; });
}
inline Vec operator-(Vec a, Vec b) {
  return from_lanes([&](int i) { return a.lane[i] - b.lane[i]; });
}
inline Vec operator*(Vec a, Vec b) {
  return from_lanes([&](int i) { return a.lane[i] * b.lane[i]; });
}
inline Vec operator/(Vec a, Vec b) {
  return from_lanes([&](int i) { return a.lane[i] / b.lane[i]; });
}
inline Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

// A NaN in v stays.
inline Vec at_least(Vec v, Vec limit) {
  return from_lanes([&](int i) { return v.lane[i] < limit.lane[i] ? limit.lane[i] : v.lane[i]; });
}
inline Vec at_most(Vec v, Vec limit) {
  return from_lanes([&](int i) { return v.lane[i] > limit.lane[i] ? limit.lane[i] : v.lane[i]; });
}

inline Vec low_bits_as_exponent(Vec v) {
  return from_lanes([&](int i) { return bit_cast<float>(bit_cast<uint32_t>(v.lane[i]) << 23); });
}

// Exchanges lanes 0 and 1, 2 and 3, and so on.
inline Vec swap_pairs(Vec v) {
  return from_lanes([&](int i) { return v.lane[i ^ 1]; });
}

// Lane i takes the value of lane i ^ mask.
inline Vec exchange(Vec v, int mask) {
  return from_lanes([&](int i) { return v.lane[i ^ mask]; });
}

// Makes the compiler finish v here, in a register. Otherwise GCC starts many products before it adds any, and keeps a
// second copy of each sum that is later cast, and so spills.
inline Vec in_order(Vec v) { return v; }

// For these, a lane's bits are integers: so many of an operand's, or one 32-bit sum.
constexpr int kIntegersPerWord = 2;

inline Vec dot_shorts(Vec a, Vec b, Vec sum) {
  struct Pair {
    int16_t first, second;
  };
  return from_lanes([&](int i) {
    const Pair x = bit_cast<Pair>(a.lane[i]), y = bit_cast<Pair>(b.lane[i]);
    return bit_cast<float>(bit_cast<int32_t>(sum.lane[i]) + x.first * y.first + x.second * y.second);
  });
}

// A pair, of each one's low 16 bits.
inline Vec low_halves(Vec first, Vec second) {
  return from_lanes([&](int i) {
    return bit_cast<float>((bit_cast<uint32_t>(first.lane[i]) & 0xffff) | bit_cast<uint32_t>(second.lane[i]) << 16);
  });
}

inline Vec add_integers(Vec a, Vec b) {
  return from_lanes(
      [&](int i) { return bit_cast<float>(bit_cast<uint32_t>(a.lane[i]) + bit_cast<uint32_t>(b.lane[i])); });
}

// As a float.
inline Vec difference_of_integers(Vec a, Vec b) {
  return from_lanes(
      [&](int i) { return static_cast<float>(bit_cast<int32_t>(a.lane[i]) - bit_cast<int32_t>(b.lane[i])); });
}

inline float sum(Vec v) {
  const float* x = v.lane;
  return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]));
}

// Loads widen to fp32 and stores round to nearest even. Neither needs a vector-aligned address.
template <class T>
inline Vec load(const T* from) {
  return from_lanes([&](int i) { return widen(from[i]); });
}

template <class T>
inline void store(T* to, Vec v) {
  for (int i = 0; i < kLanes; ++i) narrow(v.lane[i], to + i);
}

}  // namespace ditfuse::portable
