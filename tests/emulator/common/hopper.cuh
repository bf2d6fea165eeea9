// The host twin of csrc/common/hopper.cuh.
#pragma once

#include "async.h"
#include "common/descriptors.h"
#include "common/tiles.cuh"

#if EMULATED_WAVE == 32
#define DITFUSE_HOPPER
#define DITFUSE_WGMMA
#define __grid_constant__

inline void __syncwarp() { emulator::exchange({}); }

namespace ditfuse::gpu {

using emulator::async::init_barrier;
using emulator::async::shared_address;
using emulator::async::TensorMap;
using emulator::async::wait_for_phase;
using emulator::async::wgmma_commit;
using emulator::async::wgmma_fence;
using Barrier = uint64_t;

inline int encode_tensor_map(TensorMap* map, void* data, const uint64_t (&sizes)[4], const uint64_t (&strides)[3],
                             const uint32_t (&box)[4]) {
  *map = {static_cast<const char*>(data),
          {sizes[0], sizes[1], sizes[2], sizes[3]},
          {2, strides[0], strides[1], strides[2]},
          {box[0], box[1], box[2], box[3]},
          128};
  last_fault = "invalid tensor map";
  return !emulator::async::is_valid(*map);
}

inline void arrive(Barrier* barrier) { emulator::async::arrive(barrier, 0); }
inline void arrive_expecting(Barrier* barrier, int bytes) { emulator::async::arrive(barrier, bytes); }

inline void start_box_copy(char* shared, const TensorMap* map, Barrier* barrier, int x, int y, int z, int w) {
  emulator::async::start_box_copy(shared, *map, barrier, {x, y, z, w});
}

inline void fence_async_proxy() { emulator::async::fence_proxy(); }
inline int same_in_warp(int value) { return emulator::exchange({{uint32_t(value)}})[0].words[0]; }
inline void sync_named(int name, int threads) { emulator::named_barrier(name, threads, true); }
inline void arrive_named(int name, int threads) { emulator::named_barrier(name, threads, false); }

template <int>
void give_up_registers() {}
template <int>
void take_registers() {}
template <class Value>
void pin(Value&) {}

template <int kPending>
void wgmma_wait() {
  emulator::async::wgmma_wait(kPending);
}

template <class T>
float widen_bits(uint16_t bits) {
  return widen(T{bits});
}

template <class T>
void wgmma(Sums (&d)[8], uint64_t a, uint64_t b, bool add, T) {
  emulator::async::wgmma({reinterpret_cast<float*>(d), 128, nullptr, a, b, false, add, widen_bits<T>});
}

template <class T, int kTiles>
void wgmma(Sums (&d)[kTiles], const Operand& a, uint64_t b, T) {
  emulator::async::wgmma({reinterpret_cast<float*>(d), 16 * kTiles, a.pairs, 0, b, true, true, widen_bits<T>});
}

}  // namespace ditfuse::gpu

#endif
