// Reductions over lanes and over a block, for waves of 32 or 64. Every thread must call them, and gets the result.
#pragma once

#include "common/intrinsics.cuh"

namespace ditfuse::gpu {

constexpr int kMaxThreads = 512;

// Over each aligned group of `lanes`, a power of two.
DITFUSE_DEVICE float group_sum(float value, int lanes) {
#pragma unroll
  for (int mask = kWaveSize / 2; mask > 0; mask /= 2) {
    if (mask < lanes) value += shuffle_xor(value, mask);
  }
  return value;
}

// Each use in a kernel has its own Slot, and so its own shared memory. That saves a barrier between uses.
template <int Slot>
DITFUSE_DEVICE float block_sum(float value) {
  __shared__ float partial[kMaxThreads / kWaveSize];
  value = group_sum(value, kWaveSize);
  if (threadIdx.x % kWaveSize == 0) partial[threadIdx.x / kWaveSize] = value;
  __syncthreads();
  float total = 0;
  for (unsigned wave = 0; wave < blockDim.x / kWaveSize; ++wave) total += partial[wave];
  return total;
}

// Of values that are not negative.
DITFUSE_DEVICE float block_max(float value) {
  __shared__ float partial[kMaxThreads / kWaveSize];
#pragma unroll
  for (int mask = kWaveSize / 2; mask > 0; mask /= 2) value = fmaxf(value, shuffle_xor(value, mask));
  if (threadIdx.x % kWaveSize == 0) partial[threadIdx.x / kWaveSize] = value;
  __syncthreads();
  for (unsigned wave = 0; wave < blockDim.x / kWaveSize; ++wave) value = fmaxf(value, partial[wave]);
  return value;
}

// Enough threads for this many tasks, in whole waves of either width.
static inline unsigned threads_for(int64_t tasks) {
  return tasks >= kMaxThreads ? kMaxThreads : (tasks + 63) / 64 * 64;
}

}  // namespace ditfuse::gpu
