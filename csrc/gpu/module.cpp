// The ditfuse._gpu module. Each kernel takes (arguments, variant, device index, stream handle).
#include <stdexcept>

#include "common/binding.h"
#include "gpu/kernels.h"

namespace py = pybind11;

namespace ditfuse::gpu {
namespace {

void check(int error) {
  if (error) throw std::runtime_error(describe_error(error));
}

template <class Args>
auto bound(int (*kernel)(const Args&, int, void*), Args (*from)(const py::tuple&)) {
  return [=](const py::tuple& fields, int variant, int device, uintptr_t stream) {
    const Args args = from(fields);
    check(select_device(device));
    check(kernel(args, variant, reinterpret_cast<void*>(stream)));
  };
}

bool matrix_cores(int device) {
  bool present = false;
  check(probe(device, &present));
  return present;
}

auto asked_of_device(bool (*question)()) {
  return [=](int device) {
    check(select_device(device));
    return question();
  };
}

}  // namespace
}  // namespace ditfuse::gpu

PYBIND11_MODULE(_gpu, module) {
  using namespace ditfuse;
  module.attr("platform") = gpu::platform();
  module.def("has_matrix_cores", gpu::matrix_cores, "Raises if this build cannot run on the device at all.");
  module.def("has_hopper_attention", gpu::asked_of_device(gpu::has_hopper_attention));
  module.def("has_fp8_attention", gpu::asked_of_device(gpu::has_fp8_attention));
  module.def("norm_modulate", gpu::bound(gpu::norm_modulate, norm_args_from));
  module.def("qk_norm_rope", gpu::bound(gpu::qk_norm_rope, rope_args_from));
  module.def("activation", gpu::bound(gpu::activation, activation_args_from));
  module.def("attention", gpu::bound(gpu::attention, attention_args_from));
  module.def("int8_attention", gpu::bound(gpu::int8_attention, int8_attention_args_from));
  module.def("hopper_attention", gpu::bound(gpu::hopper_attention, attention_args_from));
}
