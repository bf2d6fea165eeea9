// Flash attention on mma.sync, with int8 queries and keys, and 16-bit or fp8 values. It is for NVIDIA's GPUs.
//
// Keys lie in shared memory in an order that leaves each lane with the logits of four neighbours in each 16. Those are
// the ones that it must hold for an fp8 product with the values, so no weight ever moves between lanes.
#include "gpu/kernels.h"
#include "gpu/softmax.cuh"

namespace ditfuse::gpu {
namespace {

constexpr int kThreads = 256, kKeys = 64;

// Rows are padded by 16 bytes, which puts those of one matrix load on different banks.
template <int kHead, bool kFp8Values>
struct Shape {
  static constexpr int D = kHead;
  static constexpr bool kFp8 = kFp8Values;
  static constexpr int kValueRows = kFp8 ? D : kKeys, kValueBytes = kFp8 ? kKeys : 2 * D;
  static constexpr int kValuesAt = kKeys * (D + 16), kFactorsAt = kValuesAt + kValueRows * (kValueBytes + 16);
  static constexpr int kSharedBytes = kFactorsAt + 2 * kKeys * 4;
};

#if defined(DITFUSE_MATRIX_CORES) && !defined(DITFUSE_MFMA)

// Weights are at most 1, and e4m3 reaches 448.
constexpr float kWeightGain = 256;

DITFUSE_DEVICE constexpr int row_of_key(int key) { return key / 16 * 16 + key / 4 % 4 * 2 + key % 2 + key / 2 % 2 * 8; }

// The way back, for the columns that `for_each` gives. It counts from the lane's first key.
DITFUSE_DEVICE constexpr int key_of_column(int column) { return column / 16 * 16 + column % 2 + column / 8 % 2 * 2; }

template <int kRows, int kBytes, bool kRowsAreKeys>
struct SharedTile {
  char* start;

  // As tiles.cuh takes it, where a column is two bytes.
  __device__ auto tile(int first_row, int first_byte) const {
    char* corner = start + first_row * (kBytes + 16) + first_byte;
    return [=](int row, int column) { return corner + row * (kBytes + 16) + column * 2; };
  }

  // Rows from `valid` on become zeros.
  __device__ void fetch(const char* from, int64_t step, int valid) const {
    constexpr int kChunks = kBytes / 16, kRowsAtOnce = kThreads / kChunks;
    const int first = threadIdx.x / kChunks, byte = threadIdx.x % kChunks * 16;
    char* to = start + (kRowsAreKeys ? row_of_key(first) : first) * (kBytes + 16) + byte;
    from += first * step + byte;
#pragma unroll
    for (int row = 0; row < kRows; row += kRowsAtOnce, from += kRowsAtOnce * step) {
      start_copy(to + row * (kBytes + 16), from, first + row < valid);
    }
  }
};

template <class Sum>
DITFUSE_DEVICE void multiply_bytes(Sum (&sums)[kPerLane], const Operand& left, const Operands& right) {
  mma_m16n8k32(sums, left.pairs, right.at[0].pairs[0], right.at[0].pairs[1]);
  mma_m16n8k32(sums + 4, left.pairs, right.at[0].pairs[2], right.at[0].pairs[3]);
}

template <class T, int kTiles, class Values>
DITFUSE_DEVICE void add_values(Sums (&result)[kTiles], const Sums (&weights)[kKeys / kTile],
                               const Softmax<true>& softmax, const Values& v) {
  if (softmax.risen) softmax.rescale(result);
#pragma unroll
  for (int j = 0; j < kKeys / kTile; ++j) {
    const Operand left = as_operand<T>(weights[j]);
    for_right_tiles<kTiles * kTile>([&](int column) { return v.tile(j * kTile, 2 * column); },
                                    [&](int n, const Operand& right) { multiply_add<T>(result[n], left, right); });
  }
}

// Tensor cores keep too few bits of an fp8 product's sum for a long sequence, so each step's is added here.
template <int kTiles, class Values>
DITFUSE_DEVICE void add_fp8_values(Sums (&result)[kTiles], const Sums (&weights)[kKeys / kTile],
                                   const Softmax<true>& softmax, const Values& v) {
#ifdef DITFUSE_FP8_MMA
  Operand left[kKeys / 32];
#pragma unroll
  for (int j = 0; j < kKeys / kTile; ++j) {
#pragma unroll
    for (int slot = 0; slot < kRowsPerLane; ++slot) {
      const float* w = weights[j].at + 2 * slot;
      left[j / 2].pairs[j % 2 * 2 + slot] =
          pack_fp8(w[0] * kWeightGain, w[1] * kWeightGain, w[4] * kWeightGain, w[5] * kWeightGain);
    }
  }
#pragma unroll
  for (int n = 0; n < kTiles; ++n) {
    Sums step = {};
#pragma unroll
    for (int j = 0; j < kKeys / 32; ++j)
      multiply_bytes(step.at, left[j], load_right_transposed(v.tile(n * kTile, j * 32)));
#pragma unroll
    for (int e = 0; e < kPerLane; ++e) result[n].at[e] = result[n].at[e] * softmax.decay[row_slot(e)] + step.at[e];
  }
#endif
}

template <class T, class S>
DITFUSE_DEVICE void attend(const Int8AttentionArgs& args) {
  constexpr int D = S::D;
  const Task task(args);
  const int wave_row = threadIdx.x / kTileLanes * kTile, queries = args.q.size[1], lane_key = 2 * lane_column();
  const SharedTile<kKeys, D, true> k{dynamic_shared()};
  const SharedTile<S::kValueRows, S::kValueBytes, !S::kFp8> v{k.start + S::kValuesAt};
  float *key_scales = reinterpret_cast<float*>(k.start + S::kFactorsAt), *bias = key_scales + kKeys;
  const auto fetch_keys = [&](int start) {
    k.fetch(row_of(args.k, task.batch, start, task.kv_head), args.k.stride[1], task.keys - start);
  };
  int start = task.unmasked(args, 0);
  if (start < task.end) fetch_keys(start);

  Operand q[D / 32];
  float query_scales[kRowsPerLane];
#pragma unroll
  for (int slot = 0; slot < kRowsPerLane; ++slot) {
    const int wanted = task.first + wave_row + slot_row(slot), query = wanted < queries ? wanted : queries - 1;
    const uint32_t* words = row_of<uint32_t>(args.q, task.batch, query, task.head) + lane() % 4;
#pragma unroll
    for (int n = 0; n < D / 16; ++n) q[n / 2].pairs[n % 2 * 2 + slot] = words[4 * n];
    query_scales[slot] = args.scale * row_of<float>(args.q_scales, task.batch, task.head)[query];
  }

  Softmax<true> softmax;
  Sums result[D / kTile] = {};
  for (int next; start < task.end; start = next) {
    wait_for_copies();
    __syncthreads();  // The keys have arrived, and every wave is done with the last values.
    const int own_key = start + threadIdx.x;
    float own_scale = 0, own_bias = -INFINITY;
    if (threadIdx.x < kKeys && own_key < task.keys) {
      own_scale = row_of<float>(args.k_scales, task.batch, task.kv_head)[own_key];
      own_bias = args.key_bias.data ? task.bias_of(args, own_key) : 0;
    }
    if constexpr (S::kFp8) {
      v.fetch(row_of(args.v, task.batch, task.kv_head) + start, args.v.stride[2], D);
    } else {
      v.fetch(row_of(args.v, task.batch, start, task.kv_head), args.v.stride[1], task.keys - start);
    }
    Sums logits[kKeys / kTile];
#pragma unroll
    for (int j = 0; j < kKeys / kTile; ++j) {
      int32_t sums[kPerLane] = {};
#pragma unroll
      for (int n = 0; n < D / 32; ++n) multiply_bytes(sums, q[n], load_right_transposed(k.tile(j * kTile, n * 32)));
#pragma unroll
      for (int e = 0; e < kPerLane; ++e) logits[j].at[e] = sums[e] * query_scales[row_slot(e)];
    }

    if (threadIdx.x < kKeys) key_scales[threadIdx.x] = own_scale, bias[threadIdx.x] = own_bias;
    wait_for_copies();
    __syncthreads();  // The values have arrived, and every wave is done with the keys.
    next = task.unmasked(args, start + kKeys);
    if (next < task.end) fetch_keys(next);
    for_each(logits, [&](float& logit, int, int column) {
      logit = logit * key_scales[lane_key + key_of_column(column)] + bias[lane_key + key_of_column(column)];
    });
    if (start + kKeys > task.diagonal + 1) {
      for_each(logits, [&](float& logit, int slot, int column) {
        if (key_of_column(column) > task.diagonal + wave_row + slot_row(slot) - start - lane_key) logit = -INFINITY;
      });
    }
    softmax.weigh(logits, 1);
    if constexpr (S::kFp8) {
      add_fp8_values(result, logits, softmax, v);
    } else {
      add_values<T>(result, logits, softmax, v);
    }
  }

  if constexpr (S::kFp8) {
    const float* scales = row_of<float>(args.v_scales, task.batch, task.kv_head) + lane_column();
    for_each(result, [&](float& value, int, int column) { value *= scales[column] * (1 / kWeightGain); });
  }
  softmax.finish(result, args, task, wave_row);
#pragma unroll
  for (int e = 0; e < kPerLane; e += 2) {
    const int query = task.first + wave_row + slot_row(row_slot(e));
    if (query >= queries) continue;
    uint32_t* out = row_of<uint32_t>(args.out, task.batch, query, task.head) + (lane_column() + column_offset(e)) / 2;
#pragma unroll
    for (int n = 0; n < D / kTile; ++n) out[n * kTile / 2] = pack(result[n].at[e], result[n].at[e + 1], T{});
  }
}

#endif

// Empty for a GPU without these instructions, where Python does not launch it.
template <class T, class S>
__global__ void __launch_bounds__(kThreads) int8_attention_kernel(const Int8AttentionArgs args) {
#if defined(DITFUSE_MATRIX_CORES) && !defined(DITFUSE_MFMA)
#ifndef DITFUSE_FP8_MMA
  if constexpr (!S::kFp8)
#endif
    attend<T, S>(args);
#endif
}

template <class T, class S>
int launch_shape(const Int8AttentionArgs& args, void* stream) {
  return launch(int8_attention_kernel<T, S>, attention_blocks(args), kThreads, S::kSharedBytes, stream, args);
}

template <class T, int D>
int launch_for(const Int8AttentionArgs& args, void* stream) {
  return (args.v_scales.data ? launch_shape<T, Shape<D, true>> : launch_shape<T, Shape<D, false>>)(args, stream);
}

template <class T>
int launch_type(const Int8AttentionArgs& args, void* stream) {
  return (args.q.size[3] == 64 ? launch_for<T, 64> : launch_for<T, 128>)(args, stream);
}

}  // namespace

// Python has checked what it does for `attention`.
int int8_attention(const Int8AttentionArgs& args, int, void* stream) {
#ifdef DITFUSE_MFMA
  return cudaErrorNotSupported;
#else
  return (args.out.dtype == DType::f16 ? launch_type<Half> : launch_type<BFloat16>)(args, stream);
#endif
}

}  // namespace ditfuse::gpu
