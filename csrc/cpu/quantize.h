// From a row of floats in scratch memory to rotated int8 and a scale. ops/_int8.py defines the format.
#pragma once

#include "cpu/rows.h"

namespace ditfuse::DITFUSE_ISA {

// One factor of the Kronecker power: among each four values `step` apart, y[i] = their sum - 2 x[3 - i].
inline void rotate_fours(float* row, int64_t width, int step) {
  if (2 * step < kLanes) {
    for (float* at = row; at < row + width; at += kLanes) {
      const Vec x = load(at), other = exchange(x, step);
      store(at, (x + other) + exchange(x - other, 2 * step));
    }
  } else if (step < kLanes) {
    for (float* at = row; at < row + width; at += 2 * kLanes) {
      const Vec a = load(at), b = exchange(a, step), c = load(at + kLanes), d = exchange(c, step);
      store(at, (a + b) + (c - d));
      store(at + kLanes, (c + d) + (a - b));
    }
  } else {
    for (float* first = row; first < row + width; first += 4 * step) {
      for (float* at = first; at < first + step; at += kLanes) {
        const Vec a = load(at), b = load(at + step), c = load(at + 2 * step), d = load(at + 3 * step);
        store(at, (a + b) + (c - d));
        store(at + step, (a + b) - (c - d));
        store(at + 2 * step, (c + d) + (a - b));
        store(at + 3 * step, (c + d) - (a - b));
      }
    }
  }
}

// Returns the scale. The row is overwritten, up to a whole number of vectors.
inline float write_int8(float* row, int64_t width, int group, int8_t* out) {
  float gain = 1;
  for (int step = 1; step < group; step *= 4, gain *= 2) rotate_fours(row, width, step);
  struct Extent {
    Vec largest = splat(0), poison = splat(0);  // The second turns NaN if any value is not finite.
    Extent operator+(const Extent& other) const { return {at_least(largest, other.largest), poison + other.poison}; }
  };
  const Extent extent = fold_columns(width, Extent{}, [=](auto columns, Extent total) {
    const Vec v = columns.read(row);
    return total + Extent{at_least(v, splat(0) - v), v - v};
  });
  Vec largest = extent.largest;
  for (int mask = 1; mask < kLanes; mask *= 2) largest = at_least(largest, exchange(largest, mask));
  float lanes[kLanes];
  store(lanes, largest);
  const float wanted = lanes[0] / (gain * kLargestInt8);
  const float scale = (wanted > kSmallestScale ? wanted : kSmallestScale) + sum(extent.poison);
  const Vec factor = splat(1 / (scale * gain));
  for_columns(width, [=](auto columns) { columns.write(out, columns.read(row) * factor); });
  return scale;
}

}  // namespace ditfuse::DITFUSE_ISA
