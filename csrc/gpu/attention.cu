// Flash attention on mma.sync or MFMA.
//
// Values are fetched while the logits are multiplied, and the next keys while the values are.
#include "gpu/kernels.h"
#include "gpu/softmax.cuh"

namespace ditfuse::gpu {
namespace {

template <int kHead, bool kBiased, int kWaveCount>
struct Shape {
  static constexpr int D = kHead, kWaves = kWaveCount, kThreads = kWaves * kTileLanes;
  static constexpr bool kBias = kBiased;
  // Where there are registers for the queries, keys and values take over their place in shared memory.
  static constexpr bool kHoldsQueries = kThreads >= 256;
  // More keys a step would spill registers, or with a bias leave room for only one block in AMD's 64 KB.
  static constexpr int kKeys = D == 128 && (kWaves == 4 || kBias) ? 32 : 64;
  static constexpr int kKeysAt = kHoldsQueries ? 0 : kQueries * D * 2, kValuesAt = kKeysAt + kKeys * D * 2;
  static constexpr int kBiasAt = kValuesAt + kKeys * D * 2, kEnd = kBiasAt + (kBias ? kKeys * 4 : 0);
  static constexpr int kSharedBytes = kEnd > kQueries * D * 2 ? kEnd : kQueries * D * 2;
  // Two blocks fit AMD's 64 KB, and an RTX 4090's 100, of which NVIDIA's driver takes 1 for each.
  static_assert(2 * kSharedBytes <= (kIsAmd ? 64 : 98) * 1024);
};

#ifdef DITFUSE_MATRIX_CORES

// Rows of D 16-bit elements in shared memory. Each row's 16-byte chunks are permuted by its number, which puts the
// rows of one matrix load on different banks. Padding would too, but then two blocks outgrow an RTX 4090's 100 KB.
template <class S, int kRows>
struct SharedRows {
  static constexpr int kPitch = S::D * 2, kChunks = S::D / 8, kRowsAtOnce = S::kThreads / kChunks;
  static constexpr int kTurns = kRows / kRowsAtOnce;
  static_assert(kRows % kRowsAtOnce == 0 && kRowsAtOnce % 8 == 0);
  char* start;
  Copy copies[kTurns];

  // The tile that begins at this row and column, in the form that tiles.cuh takes. The row is a multiple of 8, and the
  // column has no bit in common with one inside the tile.
  __device__ auto tile(int first_row, int first_column) const {
    char* corner = start + first_row * kPitch + first_column / 64 * 128;
    return [=](int row, int column) {
      return corner + ((row * kPitch + (column * 2 ^ row % 8 * 16)) ^ first_column % 64 * 2);
    };
  }

  // Calls body(turn, shared address, offset in a tensor, whether its row is below `valid`) for this thread's chunks.
  template <class Body>
  __device__ void for_chunks(int64_t step, int valid, Body body) const {
    const int row = threadIdx.x / kChunks, column = threadIdx.x % kChunks * 8;
    int64_t offset = row * step + column * 2;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn, offset += kRowsAtOnce * step)
      body(turn, tile(turn * kRowsAtOnce, 0)(row, column), offset, turn * kRowsAtOnce < valid - row);
  }

  // Rows from `valid` on become zeros: what lies beyond a sequence may be NaN, or not be there at all.
  __device__ void fetch(const char* from, int64_t step, int valid) {
    for_chunks(step, valid, [&](int turn, char* shared, int64_t offset, bool inside) {
      copies[turn] = start_copy(shared, from + offset, inside);
    });
  }

  // After this and a barrier, what was fetched can be read.
  __device__ void land() const {
    keep_work_above();
    for_chunks(0, 0, [&](int turn, char* shared, int64_t, bool) { finish_copy(shared, copies[turn]); });
    wait_for_copies();
  }
};

template <class T, class S>
DITFUSE_DEVICE void attend(const AttentionArgs& args) {
  constexpr int D = S::D, kKeys = S::kKeys, kRowTiles = kQueries / S::kWaves / kTile, kKeyTiles = kKeys / kTile;
  const Task task(args);
  const int wave_row = threadIdx.x / kTileLanes * (kQueries / S::kWaves), queries = args.q.size[1];
  SharedRows<S, kQueries> q{dynamic_shared()};
  SharedRows<S, kKeys> k{q.start + S::kKeysAt}, v{q.start + S::kValuesAt};
  float* bias = reinterpret_cast<float*>(q.start + S::kBiasAt);
  const auto fetch = [&](auto& rows, const View& from, int start) {
    rows.fetch(row_of(from, task.batch, start, task.kv_head), from.stride[1], task.keys - start);
  };

  int start = task.unmasked(args, 0);
  q.fetch(row_of(args.q, task.batch, task.first, task.head), args.q.stride[1], queries - task.first);
  Operands held[kRowTiles][D / kDepth];
  if constexpr (S::kHoldsQueries) {
    q.land();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
#pragma unroll
      for (int n = 0; n < D / kDepth; ++n) held[i][n] = load_left(q.tile(wave_row + i * kTile, n * kDepth));
    }
    __syncthreads();
  }
  fetch(k, args.k, start);

  Softmax<S::kBias> softmax[kRowTiles];
  Sums result[kRowTiles][D / kTile] = {};
  for (int next; start < task.end; start = next) {
    k.land();
    __syncthreads();  // The keys have arrived, and every wave is done with the last values.
    const float own_bias = S::kBias && threadIdx.x < kKeys ? task.bias_of(args, start + threadIdx.x) : 0;
    fetch(v, args.v, start);
    Sums logits[kRowTiles][kKeyTiles] = {};
#pragma unroll
    for (int n = 0; n < D / kDepth; ++n) {
      Operands left[kRowTiles];
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i)
        left[i] = S::kHoldsQueries ? held[i][n] : load_left(q.tile(wave_row + i * kTile, n * kDepth));
#pragma unroll
      for (int j = 0; j < kKeyTiles; ++j) {
        const Operands right = load_right_transposed(k.tile(j * kTile, n * kDepth));
#pragma unroll
        for (int i = 0; i < kRowTiles; ++i) multiply_add<T>(logits[i][j], left[i], right);
      }
    }

    if (S::kBias && threadIdx.x < kKeys) bias[threadIdx.x] = own_bias;
    v.land();
    __syncthreads();  // The values have arrived, and every wave is done with the keys.
    next = task.unmasked(args, start + kKeys);
    if (next < task.end) fetch(k, args.k, next);
    Operand weights[kRowTiles][kKeyTiles];
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
      softmax[i].bias_and_mask(logits[i], task, wave_row + i * kTile, start, args.scale, bias);
      softmax[i].weigh(logits[i], args.scale);
      if (softmax[i].risen) softmax[i].rescale(result[i]);  // After the first few steps a new top is rare.
#pragma unroll
      for (int j = 0; j < kKeyTiles; ++j) weights[i][j] = as_operand<T>(logits[i][j]);
    }
#pragma unroll
    for (int j = 0; j < kKeyTiles; ++j) {
      const auto tile_at = [&](int column) { return v.tile(j * kTile, column); };
      for_right_tiles<D>(tile_at, [&](int n, const Operand& right) {
#pragma unroll
        for (int i = 0; i < kRowTiles; ++i) multiply_add<T>(result[i][n], weights[i][j], right);
      });
    }
  }

  // The output passes through the queries' place, so that it leaves in whole 16-byte pieces.
  wait_for_copies();
  __syncthreads();  // With no keys at all, the queries may still be on their way there.
#pragma unroll
  for (int i = 0; i < kRowTiles; ++i) {
    softmax[i].finish(result[i], args, task, wave_row + i * kTile);
    store_products<T>(result[i], [&](int column) { return q.tile(wave_row + i * kTile, column); });
  }
  __syncthreads();
  char* out = row_of(args.out, task.batch, task.first, task.head);
  q.for_chunks(args.out.stride[1], queries - task.first, [&](int, const char* shared, int64_t offset, bool inside) {
    if (inside) *reinterpret_cast<uint4*>(out + offset) = *reinterpret_cast<const uint4*>(shared);
  });
}

#endif

// Empty for a GPU without matrix cores, where Python does not launch it.
template <class T, class S>
__global__ void DITFUSE_ATTENTION_BOUNDS(S::kThreads) attention_kernel(const AttentionArgs args) {
#ifdef DITFUSE_MATRIX_CORES
  attend<T, S>(args);
#endif
}

template <class T, class S>
int launch_shape(const AttentionArgs& args, void* stream) {
  return launch(attention_kernel<T, S>, attention_blocks(args), S::kThreads, S::kSharedBytes, stream, args);
}

template <class T, int D, int kWaves>
int launch_for(const AttentionArgs& args, void* stream) {
  return (args.key_bias.data ? launch_shape<T, Shape<D, true, kWaves>>
                             : launch_shape<T, Shape<D, false, kWaves>>)(args, stream);
}

template <class T>
int launch_type(const AttentionArgs& args, int variant, void* stream) {
  if (args.q.size[3] == 64) return launch_for<T, 64, 4>(args, stream);
  return variant == kEightWaves ? launch_for<T, 128, 8>(args, stream) : launch_for<T, 128, 4>(args, stream);
}

}  // namespace

// Python has checked that the dtype is 16-bit, the head size 64 or 128, every row aligned to 16 bytes, and the
// block size a multiple of 128.
int attention(const AttentionArgs& args, int variant, void* stream) {
  return (args.q.dtype == DType::f16 ? launch_type<Half> : launch_type<BFloat16>)(args, variant, stream);
}

}  // namespace ditfuse::gpu
