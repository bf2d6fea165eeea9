// Flash attention on tensor cores. One block takes 128 queries of one head, 32 to a wave, past all their keys.
//
// Values are fetched while the logits are multiplied, and the next keys while the values are. Each query keeps its
// largest logit so far, and its sum and output relative to that.
#include "common/addressing.h"
#include "common/tiles.cuh"
#include "gpu/kernels.h"

namespace ditfuse::gpu {
namespace {

constexpr int kWaves = 4, kThreads = kWaves * kTileLanes, kQueries = 128;
// With 64 keys a step, heads of 128 spill registers on NVIDIA and outgrow shared memory on AMD.
constexpr int kKeys = 32;
// Bytes between shared rows. The padding puts the eight rows of one matrix load on different banks.
template <int D>
constexpr int kPitch = D * 2 + 16;

#ifdef DITFUSE_MATRIX_CORES

constexpr int kRowTiles = kQueries / kWaves / kTile, kKeyTiles = kKeys / kTile;

// Rows of D 16-bit elements in shared memory.
template <int D, int kRows>
struct SharedRows {
  static constexpr int kChunks = D / 8, kRowsAtOnce = kThreads / kChunks, kBytes = kRows * kPitch<D>;
  char* start;

  // The tile that begins at this row and column, in the form that tiles.cuh takes.
  __device__ auto tile(int first_row, int first_column) const {
    char* corner = start + first_row * kPitch<D> + first_column * 2;
    return [corner](int row, int column) { return corner + row * kPitch<D> + column * 2; };
  }

  // Calls body(shared address, global address, whether its row is below `valid`) for this thread's 16-byte chunks.
  template <class Body>
  __device__ void for_chunks(char* global, int64_t step, int valid, Body body) const {
    const int row = threadIdx.x / kChunks, column = threadIdx.x % kChunks * 8;
    global += row * step + column * 2;
#pragma unroll
    for (int i = 0; i < kRows; i += kRowsAtOnce, global += kRowsAtOnce * step)
      body(tile(i, 0)(row, column), global, i < valid - row);
  }

  // Rows from `valid` on become zeros: what lies beyond a sequence may be NaN, or not be there at all.
  __device__ void fetch(char* from, int64_t step, int valid) const {
    for_chunks(from, step, valid,
               [](char* shared, const char* global, bool inside) { copy_async(shared, global, inside); });
  }
};

using Logits = Sums[kRowTiles][kKeyTiles];

// Calls body(logit, row tile, row slot, key) for this lane's logits. Keys count from the lane's first, so that they
// are constants: registers are too scarce here to hold one for each.
template <class Body>
DITFUSE_DEVICE void for_logits(Logits& logits, Body body) {
#pragma unroll
  for (int j = 0; j < kKeyTiles; ++j) {
#pragma unroll
    for (int e = 0; e < kPerLane; ++e) {
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) body(logits[i][j].at[e], i, row_slot(e), j * kTile + column_offset(e));
    }
  }
}

// What a wave has gathered for one tile of queries.
template <int D>
struct Running {
  Sums result[D / kTile] = {};
  float top[kRowsPerLane], total[kRowsPerLane] = {};  // total covers only this lane's keys until the end.

  __device__ Running() {
    for (int slot = 0; slot < kRowsPerLane; ++slot) top[slot] = -INFINITY;
  }

  // Turns logits into weights, 2^((logit - top) * exponent), and rescales what was gathered to the new top.
  // Subtracting first matters: in a fused multiply-add, a huge logit can exceed its own rounded top and overflow.
  __device__ void weigh(Sums (&logits)[kKeyTiles], float exponent) {
    float origin[kRowsPerLane], decay[kRowsPerLane];
    bool risen = false;
#pragma unroll
    for (int slot = 0; slot < kRowsPerLane; ++slot) origin[slot] = top[slot];
    for_each(logits, [&](float& logit, int slot) { origin[slot] = fmaxf(origin[slot], logit); });
#pragma unroll
    for (int slot = 0; slot < kRowsPerLane; ++slot) {
      const float new_top = row_max(origin[slot]);
      origin[slot] = new_top == -INFINITY ? 0 : new_top;
      decay[slot] = fast_exp2((top[slot] - origin[slot]) * exponent);
      risen |= new_top != top[slot];
      top[slot] = new_top, total[slot] *= decay[slot];
    }
    for_each(logits,
             [&](float& logit, int slot) { total[slot] += logit = fast_exp2((logit - origin[slot]) * exponent); });
    // After the first few steps a new top is rare.
    if (risen) for_each(result, [&](float& value, int slot) { value *= decay[slot]; });
  }

  __device__ void normalize() {
    float inverse[kRowsPerLane];
#pragma unroll
    for (int slot = 0; slot < kRowsPerLane; ++slot) {
      total[slot] = row_sum(total[slot]);
      inverse[slot] = total[slot] == 0 ? 0 : 1 / total[slot];
    }
    for_each(result, [&](float& value, int slot) { value *= inverse[slot]; });
  }

  template <int kCount, class Body>
  __device__ static void for_each(Sums (&tiles)[kCount], Body body) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int e = 0; e < kPerLane; ++e) body(tiles[i].at[e], row_slot(e));
    }
  }
};

// kGeneral kernels take a key bias and a block mask.
template <class T, int D, bool kGeneral>
DITFUSE_DEVICE void attend(const AttentionArgs& args) {
  const int queries = args.q.size[1], heads = args.q.size[2], length = args.k.size[1];
  const unsigned tiles = (queries + kQueries - 1) / kQueries;
  const int first = blockIdx.x % tiles * kQueries, head = blockIdx.x / tiles % heads,
            batch = blockIdx.x / tiles / heads;
  const int kv_head = head / (heads / static_cast<int>(args.k.size[2])),
            wave_row = threadIdx.x / kTileLanes * (kQueries / kWaves);
  const int64_t given = args.kv_lens.data ? integer_at(args.kv_lens, batch, 0) : length;
  const int keys = given < 0 ? 0 : given > length ? length : given;
  // Query r of the block sees the keys up to diagonal + r; without causal masking, that is past them all.
  const int diagonal = args.causal ? first + keys - queries : keys;
  const int end = diagonal + kQueries < keys ? diagonal + kQueries : keys;
  const float exponent = kGeneral ? kLog2E : args.scale * kLog2E;
  // The first key from `start` on that is not masked. The block size is a multiple of kQueries.
  const auto unmasked = [&](int start) {
    const unsigned size = args.block_size;
    if (!kGeneral || !args.block_mask.data || start % kQueries) return start;
    const char* mask = row_of(args.block_mask, batch, head, first / size);
    for (unsigned block = start / size; start < end && !mask[block];) start = ++block * size;
    return start;
  };
  int start = unmasked(0);

  const SharedRows<D, kQueries> q{dynamic_shared()};
  const SharedRows<D, kKeys> k{q.start + q.kBytes}, v{k.start + k.kBytes};
  q.fetch(row_of(args.q, batch, first, head), args.q.stride[1], queries - first);
  k.fetch(row_of(args.k, batch, start, kv_head), args.k.stride[1], keys - start);

  Running<D> running[kRowTiles];
  for (int next; start < end; start = next) {
    wait_for_copies();
    __syncthreads();  // The keys have arrived, and every wave is done with the last values.
    v.fetch(row_of(args.v, batch, start, kv_head), args.v.stride[1], keys - start);
    Logits logits = {};
#pragma unroll
    for (int column = 0; column < D; column += kTile) {
      Operand left[kRowTiles];
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) left[i] = load_left(q.tile(wave_row + i * kTile, column));
#pragma unroll
      for (int j = 0; j < kKeyTiles; ++j) {
        const Operand right = load_right_transposed(k.tile(j * kTile, column));
#pragma unroll
        for (int i = 0; i < kRowTiles; ++i) multiply_add<T>(logits[i][j], left[i], right);
      }
    }

    wait_for_copies();
    __syncthreads();  // The values have arrived, and every wave is done with the keys.
    next = unmasked(start + kKeys);
    if (next < end) k.fetch(row_of(args.k, batch, next, kv_head), args.k.stride[1], keys - next);
    const int first_key = start + lane_column();
    if constexpr (kGeneral) {
      const float* bias = row_of<float>(args.key_bias, batch, first_key);
      const int biased = args.key_bias.data ? keys - first_key : 0;
      for_logits(logits,
                 [&](float& logit, int, int, int key) { logit = logit * args.scale + (key < biased ? bias[key] : 0); });
    }
    if (start + kKeys > keys || start + kKeys > diagonal + 1) {
      for_logits(logits, [&](float& logit, int i, int slot, int key) {
        const int last = diagonal + wave_row + i * kTile + slot_row(slot);
        if (key > (last < keys ? last : keys - 1) - first_key) logit = -INFINITY;
      });
    }
    Operand weights[kRowTiles][kKeyTiles];
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
      running[i].weigh(logits[i], exponent);
#pragma unroll
      for (int j = 0; j < kKeyTiles; ++j) weights[i][j] = as_operand<T>(logits[i][j]);
    }
#pragma unroll
    for (int j = 0; j < kKeyTiles; ++j) {
#pragma unroll
      for (int n = 0; n < D / kTile; ++n) {
        const Operand right = load_right(v.tile(j * kTile, n * kTile));
#pragma unroll
        for (int i = 0; i < kRowTiles; ++i) multiply_add<T>(running[i].result[n], weights[i][j], right);
      }
    }
  }

  // The output passes through the queries' place, so that it leaves in whole 16-byte pieces.
  wait_for_copies();
  __syncthreads();  // With no keys at all, the queries may still be on their way there.
#pragma unroll
  for (int i = 0; i < kRowTiles; ++i) {
    running[i].normalize();
#pragma unroll
    for (int n = 0; n < D / kTile; ++n) {
      const Operand rounded = as_operand<T>(running[i].result[n]);
      const auto at = q.tile(wave_row + i * kTile, n * kTile);
#pragma unroll
      for (int e = 0; e < kPerLane; e += 2)
        *reinterpret_cast<uint32_t*>(at(tile_row(e), tile_column(e))) = rounded.pairs[e / 2];
    }
#pragma unroll
    for (int slot = 0; slot < kRowsPerLane; ++slot) {
      const int query = first + wave_row + i * kTile + slot_row(slot);
      if (args.lse.data && query < queries && lane_column() == 0) {
        row_of<float>(args.lse, batch, head)[query] =
            running[i].top[slot] * (kGeneral ? 1 : args.scale) + logf(running[i].total[slot]);
      }
    }
  }
  __syncthreads();
  const auto write = [](const char* shared, char* global, bool inside) {
    if (inside) *reinterpret_cast<uint4*>(global) = *reinterpret_cast<const uint4*>(shared);
  };
  q.for_chunks(row_of(args.out, batch, first, head), args.out.stride[1], queries - first, write);
}

#endif

// Empty for a GPU without matrix cores, where Python does not launch it.
template <class T, int D, bool kGeneral>
__global__ void __launch_bounds__(kThreads) attention_kernel(const AttentionArgs args) {
#ifdef DITFUSE_MATRIX_CORES
  attend<T, D, kGeneral>(args);
#endif
}

template <class T, int D>
int launch_for(const AttentionArgs& args, void* stream) {
  const unsigned blocks = args.q.size[0] * args.q.size[2] * ((args.q.size[1] + kQueries - 1) / kQueries);
  const auto kernel =
      args.key_bias.data || args.block_mask.data ? attention_kernel<T, D, true> : attention_kernel<T, D, false>;
  return launch(kernel, blocks, kThreads, (kQueries + 2 * kKeys) * kPitch<D>, stream, args);
}

}  // namespace

// Python has checked that the dtype is 16-bit, the head size 64 or 128, every row aligned to 16 bytes, and the
// block size a multiple of 128.
int attention(const AttentionArgs& args, void* stream) {
  const bool half = args.q.dtype == DType::f16;
  if (args.q.size[3] == 64) return half ? launch_for<Half, 64>(args, stream) : launch_for<BFloat16, 64>(args, stream);
  return half ? launch_for<Half, 128>(args, stream) : launch_for<BFloat16, 128>(args, stream);
}

}  // namespace ditfuse::gpu
