// Converts an op's arguments from Python: a tuple in the order of the struct's fields.
#pragma once

#include <pybind11/pybind11.h>

#include "common/arguments.h"

namespace ditfuse {

// From None or (address, dtype code, bytes per element, sizes, strides in elements).
inline View view_from(pybind11::handle object) {
  View view;
  if (object.is_none()) return view;
  const auto fields = object.cast<pybind11::tuple>();
  view.data = reinterpret_cast<char*>(fields[0].cast<uintptr_t>());
  view.dtype = static_cast<DType>(fields[1].cast<int>());
  const auto element_bytes = fields[2].cast<int64_t>();
  const auto sizes = fields[3].cast<pybind11::tuple>(), strides = fields[4].cast<pybind11::tuple>();
  if (sizes.size() > 4) throw pybind11::value_error("a kernel argument has more than four axes");
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    view.size[axis] = sizes[axis].cast<int64_t>();
    view.stride[axis] = view.size[axis] == 1 ? 0 : strides[axis].cast<int64_t>() * element_bytes;
  }
  return view;
}

inline NormArgs norm_args_from(const pybind11::tuple& t) {
  const auto v = [&](int i) { return view_from(t[i]); };
  return {v(0),
          v(1),
          v(2),
          v(3),
          v(4),
          v(5),
          v(6),
          v(7),
          v(8),
          v(9),
          v(10),
          t[11].cast<float>(),
          t[12].cast<bool>(),
          t[13].cast<bool>(),
          t[14].cast<bool>()};
}

inline ActivationArgs activation_args_from(const pybind11::tuple& t) {
  const auto v = [&](int i) { return view_from(t[i]); };
  return {v(0), v(1), v(2), v(3), v(4), v(5)};
}

inline RopeArgs rope_args_from(const pybind11::tuple& t) {
  const auto v = [&](int i) { return view_from(t[i]); };
  return {v(0), v(1), v(2), v(3), v(4), v(5), v(6), v(7), t[8].cast<float>(), t[9].cast<bool>()};
}

inline AttentionArgs attention_args_from(const pybind11::tuple& t) {
  const auto v = [&](int i) { return view_from(t[i]); };
  return {v(0), v(1), v(2), v(3), v(4), v(5), v(6), v(7), t[8].cast<float>(), t[9].cast<bool>(), t[10].cast<int64_t>()};
}

}  // namespace ditfuse
