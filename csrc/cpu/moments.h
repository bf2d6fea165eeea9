// A row's mean and variance, in one pass unless that would lose precision.
#pragma once

#include "cpu/rows.h"

namespace ditfuse::DITFUSE_ISA {

struct Sums {
  Vec plain = splat(0), squares = splat(0);
  Sums operator+(const Sums& other) const { return {plain + other.plain, squares + other.squares}; }
  Sums with(Vec v) const { return {plain + v, fma(v, v, squares)}; }
};

struct Moments {
  float mean, variance;
};

template <class T>
Sums sums_about(float centre, const T* row, int64_t width) {
  return fold_columns(width, Sums{}, [=](auto columns, Sums total) {
    return total.with(columns.inside(columns.read(row) - splat(centre)));
  });
}

// From the sums of `count` values. about(centre) gives those of their distances from that centre.
//
// E[y^2] - E[y]^2 loses under half a bit while the mean is small beside the spread. Otherwise it cancels, or its
// squares overflow, so the sums are taken again about the mean. That also measures the mean's own rounding error, which
// is all the spread that a constant row has, and which a third pass leaves out.
template <class About>
Moments central_moments(Sums sums, int64_t count, About about) {
  constexpr int kMostPasses = 3;
  float centre = 0;
  for (int pass = 1;; ++pass) {
    const float offset = sum(sums.plain) / count, mean_square = sum(sums.squares) / count;
    const bool is_precise = 4 * offset * offset <= mean_square && mean_square < INFINITY;
    centre += offset;
    if (is_precise || pass == kMostPasses) return {centre, mean_square - offset * offset};
    sums = about(centre);
  }
}

}  // namespace ditfuse::DITFUSE_ISA
