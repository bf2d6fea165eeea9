// Loops over one row of any width, in the instruction set that this file is being compiled for.
//
// Code that includes this must not use templates from the standard library: the linker keeps one copy of each,
// and it might be the AVX-512 one.
#pragma once

#include <math.h>

#include "common/addressing.h"
#include DITFUSE_SIMD_HEADER

namespace ditfuse::DITFUSE_ISA {

// A whole vector at column `at`.
struct Full {
  int64_t at;
  template <class T>
  Vec read(const T* row) const {
    return load(row + at);
  }
  template <class T>
  void write(T* row, Vec v) const {
    store(row + at, v);
  }
  Vec inside(Vec v) const { return v; }
  // The processor's own prefetcher stops while a row is worked on in cache, so kernels ask for the next row.
  template <class T>
  void prefetch(const T* row) const {
#ifdef __GNUC__
    __builtin_prefetch(row + at);
#endif
  }
};

// The last few columns. Goes through a buffer, so no byte beyond the row is touched.
struct Tail {
  int64_t at, count;
  template <class T>
  Vec read(const T* row) const {
    T buffer[kLanes] = {};
    memcpy(buffer, row + at, count * sizeof(T));
    return load(buffer);
  }
  template <class T>
  void write(T* row, Vec v) const {
    T buffer[kLanes];
    store(buffer, v);
    memcpy(row + at, buffer, count * sizeof(T));
  }
  // With zeros in the lanes beyond the row.
  Vec inside(Vec v) const {
    float lanes[kLanes];
    store(lanes, v);
    return Tail{0, count}.read(lanes);
  }
  void prefetch(const void*) const {}
};

template <class Body>
inline void for_columns(int64_t width, Body body) {
  int64_t at = 0;
  for (; at + kLanes <= width; at += kLanes) body(Full{at});
  if (at < width) body(Tail{at, width - at});
}

// Folds total = step(columns, total) over a row. Four running totals hide the latency of addition.
template <class Total, class Step>
inline Total fold_columns(int64_t width, Total zero, Step step) {
  Total a = zero, b = a, c = a, d = a;
  int64_t at = 0;
  for (; at + 4 * kLanes <= width; at += 4 * kLanes) {
    a = step(Full{at}, a);
    b = step(Full{at + kLanes}, b);
    c = step(Full{at + 2 * kLanes}, c);
    d = step(Full{at + 3 * kLanes}, d);
  }
  for (; at + kLanes <= width; at += kLanes) a = step(Full{at}, a);
  if (at < width) b = step(Tail{at, width - at}, b);
  return (a + b) + (c + d);
}

// The same place one token on. Only ever prefetched, so it may lie outside the tensor.
template <class T>
inline const T* following(const T* row, const View& view) {
  return reinterpret_cast<const T*>(reinterpret_cast<uintptr_t>(row) + view.stride[1]);
}

// Converts a row to fp32; an absent one becomes `absent` throughout.
inline void widen_row(const char* row, DType dtype, int64_t width, float absent, float* to) {
  if (!row) return for_columns(width, [=](auto columns) { columns.write(to, splat(absent)); });
  with_type(dtype, [=](auto type) {
    const auto* from = reinterpret_cast<const decltype(type)*>(row);
    for_columns(width, [=](auto columns) { columns.write(to, columns.read(from)); });
  });
}

}  // namespace ditfuse::DITFUSE_ISA
