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

constexpr int kNormScratchRows = 7, kRopeScratchRows = 6, kActivationScratchRows = 3;
constexpr int kHeadsScratchRows = 1, kDequantizeScratchRows = 2;

// Up to kTaskQueries queries of one head, all in one row of the block mask.
struct AttentionTask {
  int64_t batch, head, first, count;
  float* scratch;  // 2 * (kTaskQueries + kTileKeys) rows of `pitch`, then kTileKeys * kWidestStripe
  int64_t pitch;
};

constexpr int kTaskQueries = 384, kTileKeys = 128, kWidestStripe = 64;

// Tokens of the flattened batch, and columns of the output.
struct ProductTask {
  int64_t first_token, end_token, first_column, end_column;
  // kBlockTokens * (kWidestBlock + kPackedColumns), then kTurnedRows rows of `pitch`, then `packed_words`
  float* scratch;
  int64_t pitch, packed_words;
};

constexpr int kBlockTokens = 96, kWidestBlock = 272, kPackedColumns = 256, kTurnedRows = 4;
constexpr int kWidestPanel = 64, kPanelExtraRows = 3;

#define DITFUSE_KERNELS_FOR(isa)                                \
  namespace isa {                                               \
  void norm_modulate(const NormArgs&, Share);                   \
  void qk_norm_rope(const RopeArgs&, Share);                    \
  void activation(const ActivationArgs&, Share);                \
  void quantize_heads(const HeadsArgs&, Share);                 \
  void dequantize(const DequantizeArgs&, Share);                \
  void attention(const AttentionArgs&, AttentionTask);          \
  void int8_attention(const Int8AttentionArgs&, AttentionTask); \
  void int8_product(const ProductArgs&, ProductTask);           \
  }

DITFUSE_KERNELS_FOR(avx512_bf16)
DITFUSE_KERNELS_FOR(avx512_vnni)
DITFUSE_KERNELS_FOR(avx512)
DITFUSE_KERNELS_FOR(avx_vnni)
DITFUSE_KERNELS_FOR(avx2)
DITFUSE_KERNELS_FOR(portable)

}  // namespace ditfuse
