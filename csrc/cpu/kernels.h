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

constexpr int kNormScratchRows = 5, kRopeScratchRows = 4, kActivationScratchRows = 2;

// Up to kTaskQueries queries of one head, all in one row of the block mask.
struct AttentionTask {
  int64_t batch, head, first, count;
  float* scratch;  // 2 * (kTaskQueries + kTileKeys) rows of `pitch`, then kTileKeys * kWidestStripe
  int64_t pitch;
};

constexpr int kTaskQueries = 384, kTileKeys = 128, kWidestStripe = 64;

#define DITFUSE_KERNELS_FOR(isa)                       \
  namespace isa {                                      \
  void norm_modulate(const NormArgs&, Share);          \
  void qk_norm_rope(const RopeArgs&, Share);           \
  void activation(const ActivationArgs&, Share);       \
  void attention(const AttentionArgs&, AttentionTask); \
  }

DITFUSE_KERNELS_FOR(avx512_bf16)
DITFUSE_KERNELS_FOR(avx512)
DITFUSE_KERNELS_FOR(avx2)
DITFUSE_KERNELS_FOR(portable)

}  // namespace ditfuse
