// What the binding calls. Plain C++, so that pybind11 never meets a GPU compiler. Errors are runtime codes; 0 is
// success.
#pragma once

#include "common/arguments.h"

namespace ditfuse::gpu {

const char* platform();
const char* describe_error(int error);
int select_device(int device);

// Fails if there is no driver, or no code for this GPU.
int probe(int device, bool* matrix_cores);

int norm_modulate(const NormArgs& args, void* stream);
int qk_norm_rope(const RopeArgs& args, void* stream);
int activation(const ActivationArgs& args, void* stream);
int attention(const AttentionArgs& args, void* stream);

}  // namespace ditfuse::gpu
