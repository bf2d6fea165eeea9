// What the attention kernels share: which keys a block of queries sees, and the running softmax over them.
#pragma once

#include "common/addressing.h"
#include "common/tiles.cuh"

namespace ditfuse::gpu {

// One block takes this many queries of one head past all their keys. A block mask's size is a multiple of it.
constexpr int kQueries = 128;

static inline unsigned attention_blocks(const AttentionArgs& args) {
  return args.q.size[0] * args.q.size[2] * ((args.q.size[1] + kQueries - 1) / kQueries);
}

#ifdef DITFUSE_MATRIX_CORES

// This block's queries, and the keys that they may see.
struct Task {
  int first, head, kv_head, batch;
  int keys;      // that are valid
  int diagonal;  // Query r of the block sees the keys up to diagonal + r; without causal masking, that is past them
                 // all.
  int end;       // No query of the block sees this key, or a later one.

  __device__ explicit Task(const AttentionArgs& args) {
    const int queries = args.q.size[1], heads = args.q.size[2], length = args.k.size[1];
    const unsigned tiles = (queries + kQueries - 1) / kQueries;
    first = blockIdx.x % tiles * kQueries, head = blockIdx.x / tiles % heads, batch = blockIdx.x / tiles / heads;
    kv_head = head / (heads / static_cast<int>(args.k.size[2]));
    const int64_t given = args.kv_lens.data ? integer_at(args.kv_lens, batch, 0) : length;
    keys = given < 0 ? 0 : given > length ? length : given;
    diagonal = args.causal ? first + keys - queries : keys;
    end = diagonal + kQueries < keys ? diagonal + kQueries : keys;
  }

  // The first key from `start` on that the block mask leaves, or one from `end` on.
  __device__ int unmasked(const AttentionArgs& args, int start) const {
    if (!args.block_mask.data || start % kQueries) return start;
    const unsigned size = args.block_size;
    const char* mask = row_of(args.block_mask, batch, head, first / size);
    for (unsigned block = start / size; start < end && !mask[block];) start = ++block * size;
    return start;
  }

  __device__ float bias_of(const AttentionArgs& args, int key) const {
    return key < keys ? float_at(args.key_bias, batch, key) : 0;
  }
};

// Calls body(value, row slot, column) for this lane's part of a row of tiles. Columns count from the lane's first, so
// that they are constants: registers are too scarce here to hold one for each.
template <int kTiles, class Body>
DITFUSE_DEVICE void for_each(Sums (&tiles)[kTiles], Body body) {
#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
#pragma unroll
    for (int e = 0; e < kPerLane; ++e) body(tiles[i].at[e], row_slot(e), i * kTile + column_offset(e));
  }
}

// For 16 queries: each keeps its largest logit so far, and the sum of its weights relative to that.
// With kBias, logits are scaled when the bias is added; otherwise only in the exponent.
template <bool kBias>
struct Softmax {
  float top[kRowsPerLane], decay[kRowsPerLane];
  float total[kRowsPerLane] = {};  // It covers only this lane's keys until the end.
  bool risen;

  __device__ Softmax() {
    for (int slot = 0; slot < kRowsPerLane; ++slot) top[slot] = -INFINITY;
  }

  // For the keys from `start` on and the block's queries from `row` on. `bias` is those keys', in shared memory.
  template <int kTiles>
  __device__ static void bias_and_mask(Sums (&logits)[kTiles], const Task& task, int row, int start, float scale,
                                       const float* bias) {
    if constexpr (kBias) {
      bias += lane_column();
      for_each(logits, [&](float& logit, int, int key) { logit = logit * scale + bias[key]; });
    }
    if (start + kTiles * kTile <= task.keys && start + kTiles * kTile <= task.diagonal + 1) return;
    for_each(logits, [&](float& logit, int slot, int key) {
      const int last = task.diagonal + row + slot_row(slot);
      if (key > (last < task.keys ? last : task.keys - 1) - start - lane_column()) logit = -INFINITY;
    });
  }

  // Turns logits into weights, 2^((logit - top) * exponent).
  // Subtracting first matters: in a fused multiply-add, a huge logit can exceed its own rounded top and overflow.
  template <int kTiles>
  __device__ void weigh(Sums (&logits)[kTiles], float scale) {
    const float exponent = kBias ? kLog2E : scale * kLog2E;
    float origin[kRowsPerLane];
    risen = false;
#pragma unroll
    for (int slot = 0; slot < kRowsPerLane; ++slot) origin[slot] = top[slot];
    for_each(logits, [&](float& logit, int slot, int) { origin[slot] = fmaxf(origin[slot], logit); });
#pragma unroll
    for (int slot = 0; slot < kRowsPerLane; ++slot) {
      const float new_top = row_max(origin[slot]);
      origin[slot] = new_top == -INFINITY ? 0 : new_top;
      decay[slot] = fast_exp2((top[slot] - origin[slot]) * exponent);
      risen |= new_top != top[slot];
      top[slot] = new_top, total[slot] *= decay[slot];
    }
    for_each(logits,
             [&](float& logit, int slot, int) { total[slot] += logit = fast_exp2((logit - origin[slot]) * exponent); });
  }

  // Brings what was gathered before the last `weigh` to the new top.
  template <int kTiles>
  __device__ void rescale(Sums (&result)[kTiles]) const {
    for_each(result, [&](float& value, int slot, int) { value *= decay[slot]; });
  }

  // Divides by the sum of the weights, and writes its logarithm if that is wanted.
  template <int kTiles>
  __device__ void finish(Sums (&result)[kTiles], const AttentionArgs& args, const Task& task, int row) {
#pragma unroll
    for (int slot = 0; slot < kRowsPerLane; ++slot) {
      const float sum = row_sum(total[slot]);
      decay[slot] = sum == 0 ? 0 : fast_inverse(sum);
      const int query = task.first + row + slot_row(slot);
      if (args.lse.data && query < args.q.size[1] && lane_column() == 0) {
        row_of<float>(args.lse, task.batch, task.head)[query] = top[slot] * (kBias ? 1 : args.scale) + logf(sum);
      }
    }
    // A query with no keys had weights of 0, but 0 times an infinite value is NaN.
    for_each(result, [&](float& value, int slot, int) { value = decay[slot] == 0 ? 0 : value * decay[slot]; });
  }
};

#endif

}  // namespace ditfuse::gpu
