// Finding rows in a View, on the CPU and the GPU alike. Every offset is 64-bit.
#pragma once

#include "common/arguments.h"
#include "common/float16.h"

namespace ditfuse {

template <class T = char>
DITFUSE_INLINE T* row_of(const View& view, int64_t batch, int64_t token, int64_t head = 0) {
  return reinterpret_cast<T*>(view.data + batch * view.stride[0] + token * view.stride[1] + head * view.stride[2]);
}

DITFUSE_INLINE int64_t integer_at(const View& view, int64_t batch, int64_t token) {
  return view.dtype == DType::i32 ? *row_of<int32_t>(view, batch, token) : *row_of<int64_t>(view, batch, token);
}

DITFUSE_INLINE float float_at(const View& view, int64_t batch, int64_t token) {
  if (view.dtype == DType::f32) return *row_of<float>(view, batch, token);
  return view.dtype == DType::f16 ? widen(*row_of<Half>(view, batch, token))
                                  : widen(*row_of<BFloat16>(view, batch, token));
}

// How many pairs of channels are rotated in this token.
DITFUSE_INLINE int64_t pairs_rotated(const RopeArgs& args, int64_t token) {
  if (!args.cos.data || token < args.start || token >= args.start + args.cos.size[1]) return 0;
  return args.per_channel ? args.cos.size[3] / 2 : args.cos.size[3];
}

// Calls body with a value of the C++ type that dtype names. For host code.
template <class Body>
static inline auto with_type(DType dtype, Body body) {
  if (dtype == DType::bf16) return body(BFloat16{});
  if (dtype == DType::f16) return body(Half{});
  return body(float{});
}

}  // namespace ditfuse
