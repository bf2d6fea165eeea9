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

// Whether the code that this device would run has the Hopper kernel.
bool has_hopper_attention();
// And whether its int8 attention takes fp8 values.
bool has_fp8_attention();

// Variants, numbered as in VARIANTS of ops/_gpu.py. 0 is each kernel's default.
constexpr int kGeneral = 1;     // Of a row kernel: never one of the specialised forms.
constexpr int kEightWaves = 1;  // Of attention.
constexpr int kTwoStages = 1;   // Of hopper_attention, where it adds to the next.
constexpr int kNoTurns = 2;

int norm_modulate(const NormArgs& args, int variant, void* stream);
int qk_norm_rope(const RopeArgs& args, int variant, void* stream);
int activation(const ActivationArgs& args, int variant, void* stream);
int attention(const AttentionArgs& args, int variant, void* stream);
int int8_attention(const Int8AttentionArgs& args, int variant, void* stream);
int hopper_attention(const AttentionArgs& args, int variant, void* stream);

}  // namespace ditfuse::gpu
