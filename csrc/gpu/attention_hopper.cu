// Flash attention on Hopper's wgmma and copy engine (TMA).
//
// One warp produces: it walks the block mask, and fills a ring of stages with tiles of 128 keys and values. Two
// warpgroups consume, 64 queries each. A consumer starts the next tile's logits and this tile's values together, and
// takes the softmax of the first while the second runs. The two take turns to start theirs, so that the tensor cores
// work for one while the other is at its softmax.
#include "common/hopper.cuh"
#include "gpu/kernels.h"
#include "gpu/softmax.cuh"

namespace ditfuse::gpu {

#ifdef DITFUSE_HOPPER
namespace {

constexpr int kKeys = kSlabRows, kMaxStages = 3;
constexpr int kWarp = 32, kWarpgroup = 4 * kWarp, kConsumers = 2 * kWarpgroup, kThreads = kWarpgroup + kConsumers;
static_assert(kQueries == kSlabRows);

struct Params {
  TensorMap q, k, v;
  AttentionArgs args;
  int stages;
  bool take_turns;
};

// What follows the tiles in shared memory.
struct Control {
  float bias[kMaxStages][kKeys];
  uint64_t q_full, tail_full, k_full[kMaxStages], k_empty[kMaxStages], v_full[kMaxStages], v_empty[kMaxStages];
  int start[kMaxStages];  // The stage's first key, or kNoMoreKeys.
};

template <int D>
constexpr int kTileBytes = D / kSlabColumns * kSlabBytes;

template <int D>
constexpr int shared_bytes(int stages) {
  return kSwizzleBytes + (1 + 2 * stages) * kTileBytes<D> + sizeof(Control);
}

static_assert(shared_bytes<128>(kMaxStages) <= 227 * 1024);

#ifdef DITFUSE_WGMMA

constexpr int kNoMoreKeys = -1;
// Named barriers, one of each for each consumer. 0 is __syncthreads'.
constexpr int kTurn = 1, kDoneWithQueries = 3;

template <int D>
struct Shared {
  char* q;
  Control* control;

  __device__ explicit Shared(int stages) {
    q = dynamic_shared() + (0 - shared_address(dynamic_shared())) % kSwizzleBytes;
    control = reinterpret_cast<Control*>(k(stages));
  }
  __device__ char* k(int stage) const { return q + (1 + 2 * stage) * kTileBytes<D>; }
  __device__ char* v(int stage) const { return k(stage) + kTileBytes<D>; }
};

// A place in the ring. The parity is that of the lap.
struct Slot {
  int stage = 0, parity = 0;

  __device__ Slot next(int stages) const { return stage + 1 < stages ? Slot{stage + 1, parity} : Slot{0, parity ^ 1}; }
};

template <int D, bool kBias>
DITFUSE_DEVICE void produce(const Params& params, const Task& task, const Shared<D>& shared) {
  Control& control = *shared.control;
  const auto copy = [&](char* to, const TensorMap& map, Barrier* full, int token, int head) {
    if (lane() != 0) return;
    arrive_expecting(full, kTileBytes<D>);
#pragma unroll
    for (int column = 0; column < D; column += kSlabColumns)
      start_box_copy(to + tile_offset(0, column), &map, full, column, token, head, task.batch);
  };
  copy(shared.q, params.q, &control.q_full, task.first, task.head);

  Slot slot;
  for (int start = task.unmasked(params.args, 0); start < task.end; start = task.unmasked(params.args, start + kKeys)) {
    const int stage = slot.stage, valid = task.keys - start;
    float bias[kKeys / kWarp];  // Read before the wait, so that it does not hold up the keys.
#pragma unroll
    for (int i = 0; i < kKeys / kWarp; ++i) bias[i] = kBias ? task.bias_of(params.args, start + i * kWarp + lane()) : 0;
    wait_for_phase(&control.k_empty[stage], slot.parity ^ 1);
    if constexpr (kBias) {
#pragma unroll
      for (int i = 0; i < kKeys / kWarp; ++i) control.bias[stage][i * kWarp + lane()] = bias[i];
    }
    if (lane() == 0) control.start[stage] = start;
    __syncwarp();  // The arrival of lane 0 publishes what all have written.
    copy(shared.k(stage), params.k, &control.k_full[stage], start, task.kv_head);

    wait_for_phase(&control.v_empty[stage], slot.parity ^ 1);
    __syncwarp();
    const bool has_unused = valid < kKeys && task.keys < params.args.k.size[1];
    copy(shared.v(stage), params.v, has_unused ? &control.tail_full : &control.v_full[stage], start, task.kv_head);
    if (has_unused) {
      // A cache holds anything past kv_lens, and 0 * NaN is NaN. This happens in the last tile or not at all.
      wait_for_phase(&control.tail_full, 0);
      for (int row = valid + lane() / 8; row < kKeys; row += kWarp / 8) {
#pragma unroll
        for (int column = 0; column < D; column += kSlabColumns)
          *reinterpret_cast<uint4*>(shared.v(stage) + tile_offset(row, column + lane() % 8 * 8)) =
              make_uint4(0, 0, 0, 0);
      }
      fence_async_proxy();  // The zeros are for wgmma.
      __syncwarp();
      if (lane() == 0) arrive(&control.v_full[stage]);
    }
    slot = slot.next(params.stages);
  }
  if (lane() == 0) {
    wait_for_phase(&control.k_empty[slot.stage], slot.parity ^ 1);
    control.start[slot.stage] = kNoMoreKeys;
    arrive(&control.k_full[slot.stage]);
  }
}

template <class T, int D, bool kBias>
struct Consumer {
  const Params& params;
  const Task& task;
  const Shared<D>& shared;
  const int group;  // 0 or 1
  Sums logits[kKeys / kTile], result[D / kTile] = {};
  Operand weights[kKeys / kTile];
  Softmax<kBias> softmax;

  __device__ Consumer(const Params& params, const Task& task, const Shared<D>& shared, int group)
      : params(params), task(task), shared(shared), group(group) {}

  __device__ static int warp_row() { return (threadIdx.x - kWarpgroup) / kWarp * kTile; }

  template <int kTiles>
  __device__ static void pin_all(Sums (&sums)[kTiles]) {
    for_each(sums, [](float& value, int, int) { pin(value); });
  }

  __device__ static void release(Barrier* empty) {
    __syncwarp();
    if (lane() == 0) arrive(empty);
  }

  __device__ int wait_for_keys(Slot slot) const {
    wait_for_phase(&shared.control->k_full[slot.stage], slot.parity);
    return same_in_warp(shared.control->start[slot.stage]);
  }

  __device__ void start_logits(Slot slot) {
    const uint64_t q = moved(summing_columns(shared_address(shared.q)), group * kQueries / 2, 0);
    const uint64_t k = summing_columns(shared_address(shared.k(slot.stage)));
    wgmma_fence();
#pragma unroll
    for (int column = 0; column < D; column += kTile)
      wgmma(logits, moved(q, 0, column), moved(k, 0, column), column > 0, T{});
    wgmma_commit();
  }

  __device__ void start_values(Slot slot) {
    const uint64_t v = summing_rows(shared_address(shared.v(slot.stage)));
    wait_for_phase(&shared.control->v_full[slot.stage], slot.parity);
    wgmma_fence();
#pragma unroll
    for (int j = 0; j < kKeys / kTile; ++j) wgmma(result, weights[j], moved(v, j * kTile, 0), T{});
    wgmma_commit();
  }

  // Once the logits are finished.
  __device__ void weigh(Slot slot, int start) {
    pin_all(logits);
    softmax.bias_and_mask(logits, task, warp_row(), start, params.args.scale, shared.control->bias[slot.stage]);
    release(&shared.control->k_empty[slot.stage]);
    softmax.weigh(logits, params.args.scale);
    pin_all(logits);  // Or the compiler may leave this work until after the next wait.
  }

  // Once the values are finished, which frees the last weights.
  __device__ void prepare_values() {
    pin_all(result);
    softmax.rescale(result);
    pin_all(result);
#pragma unroll
    for (int j = 0; j < kKeys / kTile; ++j) {
      weights[j] = as_operand<T>(logits[j]);
#pragma unroll
      for (uint32_t& pair : weights[j].pairs) pin(pair);
    }
  }

  __device__ void await_turn() const {
    if (params.take_turns) sync_named(kTurn + group, kConsumers);
  }

  __device__ void pass_turn() const {
    if (params.take_turns) arrive_named(kTurn + 1 - group, kConsumers);
  }

  __device__ void gather() {
    Slot slot;
    wait_for_phase(&shared.control->q_full, 0);
    int start = wait_for_keys(slot);
    if (start == kNoMoreKeys) return;
    if (group == 1) pass_turn();
    start_logits(slot);
    wgmma_wait<0>();
    weigh(slot, start);
    prepare_values();
    Slot next = slot.next(params.stages);
    for (start = wait_for_keys(next); start != kNoMoreKeys;) {
      await_turn();
      start_logits(next);
      start_values(slot);
      pass_turn();
      wgmma_wait<1>();  // The logits are finished.
      weigh(next, start);
      // This wait is a loop, which ptxas will not move the next one across. It would put that before the softmax.
      const Slot after = next.next(params.stages);
      start = wait_for_keys(after);
      wgmma_wait<0>();  // The values are finished.
      release(&shared.control->v_empty[slot.stage]);
      prepare_values();
      slot = next, next = after;
    }
    if (group == 0) await_turn();  // No barrier is left half full.
    start_values(slot);
    wgmma_wait<0>();
    pin_all(result);
  }

  // The output passes through the queries' place, so that it leaves in whole 16-byte pieces.
  __device__ void write() {
    const AttentionArgs& args = params.args;
    softmax.finish(result, args, task, warp_row());
    sync_named(kDoneWithQueries + group, kWarpgroup);
    char* rows = shared.q + tile_offset(warp_row(), 0);
    store_products<T>(result, [&](int first) {
      return [=](int row, int column) { return rows + tile_offset(row, first + column); };
    });
    __syncwarp();
    constexpr int kChunks = D / 8;
#pragma unroll
    for (int turn = 0; turn < kTile; turn += kWarp / kChunks) {
      const int row = turn + lane() / kChunks, column = lane() % kChunks * 8, query = task.first + warp_row() + row;
      if (query >= args.q.size[1]) continue;
      *reinterpret_cast<uint4*>(row_of<T>(args.out, task.batch, query, task.head) + column) =
          *reinterpret_cast<const uint4*>(rows + tile_offset(row, column));
    }
  }
};

template <class T, int D, bool kBias>
__global__ void __launch_bounds__(kThreads, 1) hopper_attention_kernel(const __grid_constant__ Params params) {
  const Shared<D> shared(params.stages);
  if (threadIdx.x == 0) {
    Control& control = *shared.control;
    init_barrier(&control.q_full, 1), init_barrier(&control.tail_full, 1);
    for (int stage = 0; stage < kMaxStages; ++stage) {
      init_barrier(&control.k_full[stage], 1), init_barrier(&control.k_empty[stage], kConsumers / kWarp);
      init_barrier(&control.v_full[stage], 1), init_barrier(&control.v_empty[stage], kConsumers / kWarp);
    }
    fence_async_proxy();
  }
  __syncthreads();
  const Task task(params.args);
  // Every thread starts with 168 registers. A consumer needs 160 for its tiles alone.
  const int warpgroup = same_in_warp(threadIdx.x / kWarpgroup);
  if (warpgroup == 0) {
    give_up_registers<40>();
    if (threadIdx.x < kWarp) produce<D, kBias>(params, task, shared);
  } else {
    take_registers<232>();
    Consumer<T, D, kBias> consumer(params, task, shared, warpgroup - 1);
    consumer.gather();
    consumer.write();
  }
}

#else

// For every other GPU. Its bounds are how has_hopper_attention tells the two apart.
template <class T, int D, bool kBias>
__global__ void __launch_bounds__(kWarp, 1) hopper_attention_kernel(const __grid_constant__ Params) {}

#endif

int map_of(const View& view, TensorMap* map) {
  // The stride of an axis of size 1 is never used, but must be valid.
  const auto stride = [&](int axis) -> uint64_t { return view.size[axis] == 1 ? 16 : view.stride[axis]; };
  const auto size = [&](int axis) -> uint64_t { return view.size[axis]; };
  return encode_tensor_map(map, view.data, {size(3), size(1), size(2), size(0)}, {stride(1), stride(2), stride(0)},
                           {kSlabColumns, kSlabRows, 1, 1});
}

template <class T, int D>
int launch_for(const Params& params, void* stream) {
  const auto kernel =
      params.args.key_bias.data ? hopper_attention_kernel<T, D, true> : hopper_attention_kernel<T, D, false>;
  return launch(kernel, attention_blocks(params.args), kThreads, shared_bytes<D>(params.stages), stream, params);
}

template <class T>
int launch_type(const Params& params, void* stream) {
  return params.args.q.size[3] == 64 ? launch_for<T, 64>(params, stream) : launch_for<T, 128>(params, stream);
}

}  // namespace

bool has_hopper_attention() {
  cudaFuncAttributes code;
  const void* kernel = reinterpret_cast<const void*>(hopper_attention_kernel<BFloat16, 128, false>);
  return cudaFuncGetAttributes(&code, kernel) == 0 && code.maxThreadsPerBlock >= kThreads;
}

// Python has checked what it does for `attention`, and that no axis of q, k or v is expanded.
int hopper_attention(const AttentionArgs& args, int variant, void* stream) {
  Params params = {{}, {}, {}, args, variant & kTwoStages ? 2 : 3, !(variant & kNoTurns)};
  if (const int error = map_of(args.q, &params.q)) return error;
  if (const int error = map_of(args.k, &params.k)) return error;
  if (const int error = map_of(args.v, &params.v)) return error;
  return args.q.dtype == DType::f16 ? launch_type<Half>(params, stream) : launch_type<BFloat16>(params, stream);
}

#else

bool has_hopper_attention() { return false; }
int hopper_attention(const AttentionArgs&, int, void*) { return cudaErrorNotSupported; }

#endif

}  // namespace ditfuse::gpu
