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

// Magnitudes are ordered as their bits are, and there NaN is the largest.
#ifndef DITFUSE_MAX_INSTRUCTIONS
DITFUSE_DEVICE uint32_t larger(uint32_t a, uint32_t b) { return a > b ? a : b; }

DITFUSE_DEVICE float larger_magnitude(float largest, float value) {
  return bit_cast<float>(larger(bit_cast<uint32_t>(largest), bit_cast<uint32_t>(value) & 0x7fffffffu));
}

DITFUSE_DEVICE uint32_t max_of_32_lanes(uint32_t bits) {
#pragma unroll
  for (int mask = 16; mask > 0; mask /= 2)
    bits = larger(bits, bit_cast<uint32_t>(shuffle_xor(bit_cast<float>(bits), mask)));
  return bits;
}
#endif

DITFUSE_DEVICE float block_magnitude(float largest) {
  __shared__ uint32_t partial[kMaxThreads / 32];
  partial[threadIdx.x / 32] = max_of_32_lanes(bit_cast<uint32_t>(largest));
  __syncthreads();
  return bit_cast<float>(max_of_32_lanes(threadIdx.x % 32 < blockDim.x / 32 ? partial[threadIdx.x % 32] : 0));
}

// Enough threads for this many tasks, in whole waves of either width.
static inline unsigned threads_for(int64_t tasks) {
  return tasks >= kMaxThreads ? kMaxThreads : (tasks + 63) / 64 * 64;
}

}  // namespace ditfuse::gpu
