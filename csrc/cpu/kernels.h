// The kernels that each instruction set's namespace defines.
#pragma once

#include "common/arguments.h"

namespace ditfuse {

// One thread's part of a call: tokens [begin, end) of the flattened batch, and its own scratch rows.
struct Share {
  int64_t begin, end;
  float* scratch;
  int64_t scratch_pitch;
};

constexpr int kNormScratchRows = 5, kRopeScratchRows = 4;

using NormKernel = void(const NormArgs&, Share);
using RopeKernel = void(const RopeArgs&, Share);

namespace avx512_bf16 {
NormKernel norm_modulate;
RopeKernel qk_norm_rope;
}  // namespace avx512_bf16

namespace avx512 {
NormKernel norm_modulate;
RopeKernel qk_norm_rope;
}  // namespace avx512

namespace avx2 {
NormKernel norm_modulate;
RopeKernel qk_norm_rope;
}  // namespace avx2

namespace portable {
NormKernel norm_modulate;
RopeKernel qk_norm_rope;
}  // namespace portable

}  // namespace ditfuse
