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

// Reads a call's fields in turn. A braced list is evaluated from left to right.
class Fields {
 public:
  explicit Fields(const pybind11::tuple& tuple) : tuple_(tuple) {}
  View view() { return view_from(tuple_[next_++]); }
  float real() { return tuple_[next_++].cast<float>(); }
  bool flag() { return tuple_[next_++].cast<bool>(); }
  int integer() { return tuple_[next_++].cast<int>(); }
  Norm norm() { return static_cast<Norm>(integer()); }
  int64_t size() { return tuple_[next_++].cast<int64_t>(); }

 private:
  const pybind11::tuple& tuple_;
  size_t next_ = 0;
};

inline NormArgs norm_args_from(const pybind11::tuple& tuple) {
  Fields f(tuple);
  return {f.view(), f.view(), f.view(), f.view(), f.view(), f.view(), f.view(),    f.view(), f.view(), f.view(),
          f.view(), f.view(), f.real(), f.flag(), f.flag(), f.flag(), f.integer(), f.norm(), f.real()};
}

inline ActivationArgs activation_args_from(const pybind11::tuple& tuple) {
  Fields f(tuple);
  return {f.view(), f.view(), f.view(),    f.view(),
          f.view(), f.view(), f.integer(), static_cast<Nonlinearity>(f.integer())};
}

inline RopeArgs rope_args_from(const pybind11::tuple& tuple) {
  Fields f(tuple);
  return {f.view(), f.view(), f.view(), f.view(), f.view(), f.view(), f.view(), f.view(), f.view(),
          f.view(), f.real(), f.norm(), f.norm(), f.flag(), f.flag(), f.flag(), f.flag(), f.size()};
}

inline AttentionArgs attention_args_in(Fields& f) {
  return {f.view(), f.view(), f.view(), f.view(), f.view(), f.view(), f.view(), f.view(), f.real(), f.flag(), f.size()};
}

inline AttentionArgs attention_args_from(const pybind11::tuple& tuple) {
  Fields f(tuple);
  return attention_args_in(f);
}

// Here the scales come first.
inline Int8AttentionArgs int8_attention_args_from(const pybind11::tuple& tuple) {
  Fields f(tuple);
  const View q_scales = f.view(), k_scales = f.view(), v_scales = f.view();
  const AttentionArgs attention = attention_args_in(f);
  f.flag();  // return_lse
  return {attention, q_scales, k_scales, v_scales, f.flag()};
}

inline HeadsArgs heads_args_from(const pybind11::tuple& tuple) {
  Fields f(tuple);
  return {f.view(), f.view(), f.view(), f.view(), f.view(), f.view(), f.integer()};
}

inline ProductArgs product_args_from(const pybind11::tuple& tuple) {
  Fields f(tuple);
  return {f.view(), f.view(), f.view(), f.view(), f.view(), f.view(), static_cast<Activation>(f.integer())};
}

inline DequantizeArgs dequantize_args_from(const pybind11::tuple& tuple) {
  Fields f(tuple);
  return {f.view(), f.view(), f.view(), static_cast<Packing>(f.integer())};
}

}  // namespace ditfuse
