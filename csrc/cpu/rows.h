// Loops over one row of any width, in the instruction set that this file is being compiled for.
//
// Code that includes this must not use templates from the standard library: the linker keeps one copy of each,
// and it might be the AVX-512 one.
#pragma once

#include <math.h>

#include "common/arguments.h"
#include DITFUSE_SIMD_HEADER

namespace ditfuse::DITFUSE_ISA {

// A whole vector at column `at`.
struct Full {
  int64_t at;
  template <class T>
  Vec read(const T* row, float /*padding*/ = 0) const {
    return load(row + at);
  }
  template <class T>
  void write(T* row, Vec v) const {
    store(row + at, v);
  }
};

// The last few columns. Goes through a buffer, so no byte beyond the row is touched.
struct Tail {
  int64_t at, count;
  template <class T>
  Vec read(const T* row, float padding = 0) const {
    T buffer[kLanes];
    store(buffer, splat(padding));
    memcpy(buffer, row + at, count * sizeof(T));
    return load(buffer);
  }
  template <class T>
  void write(T* row, Vec v) const {
    T buffer[kLanes];
    store(buffer, v);
    memcpy(row + at, buffer, count * sizeof(T));
  }
};

template <class Body>
inline void for_columns(int64_t width, Body body) {
  int64_t at = 0;
  for (; at + kLanes <= width; at += kLanes) body(Full{at});
  if (at < width) body(Tail{at, width - at});
}

// Folds total = step(columns, total) over a row. Four running totals hide the latency of addition.
template <class Step>
inline float sum_columns(int64_t width, Step step) {
  Vec a = splat(0), b = a, c = a, d = a;
  int64_t at = 0;
  for (; at + 4 * kLanes <= width; at += 4 * kLanes) {
    a = step(Full{at}, a);
    b = step(Full{at + kLanes}, b);
    c = step(Full{at + 2 * kLanes}, c);
    d = step(Full{at + 3 * kLanes}, d);
  }
  for (; at + kLanes <= width; at += kLanes) a = step(Full{at}, a);
  if (at < width) b = step(Tail{at, width - at}, b);
  return sum((a + b) + (c + d));
}

// Calls body with a value of the C++ type that dtype names.
template <class Body>
inline void with_type(DType dtype, Body body) {
  if (dtype == DType::bf16) return body(BFloat16{});
  if (dtype == DType::f16) return body(Half{});
  body(float{});
}

template <class T = char>
inline T* row_of(const View& view, int64_t batch, int64_t token, int64_t head = 0) {
  return reinterpret_cast<T*>(view.data + batch * view.stride[0] + token * view.stride[1] + head * view.stride[2]);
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
