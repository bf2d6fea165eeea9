// The host twin of csrc/common/intrinsics.cuh, found first on the include path. A wave of 32 is NVIDIA's; 64, AMD's.
#pragma once

#include <math.h>

#include <type_traits>

#include "common/float16.h"
#include "fibers.h"
#include "layouts.h"

#define __device__
#define __global__
#define __launch_bounds__(...)
#define DITFUSE_ATTENTION_BOUNDS(threads)
#define __shared__ static
#define __syncthreads emulator::block_barrier
#define DITFUSE_DEVICE static inline
#define DITFUSE_MATRIX_CORES
#if EMULATED_WAVE == 64
#define DITFUSE_MFMA
#endif

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(8) uint2 {
  uint32_t x, y;
};
inline uint4 make_uint4(uint32_t x, uint32_t y, uint32_t z, uint32_t w) { return {x, y, z, w}; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }

using cudaError_t = int;
constexpr int cudaErrorNotSupported = 801;
struct cudaFuncAttributes {
  int maxThreadsPerBlock = 1024;
};
inline const char* last_fault;
inline int cudaSetDevice(int) { return 0; }
inline int cudaGetLastError() { return 0; }
inline int cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return 0; }
inline const char* cudaGetErrorString(int) { return last_fault; }

namespace ditfuse::gpu {

constexpr int kWaveSize = emulator::kWave;
constexpr bool kIsAmd = kWaveSize == 64;
using emulator::dynamic_shared;

template <class Params>
int launch(void (*kernel)(Params), dim3 blocks, dim3 threads, int shared_bytes, void*, const Params& params) {
  last_fault = emulator::run_grid(blocks, threads, shared_bytes, [&] { kernel(params); });
  return last_fault != nullptr;
}

inline bool has_matrix_cores(const cudaFuncAttributes&, int) { return true; }
inline bool has_fp8_mma(const cudaFuncAttributes&) { return !kIsAmd; }

inline float shuffle(float value, int lane) {
  return bit_cast<float>(emulator::exchange({{bit_cast<uint32_t>(value)}})[lane & (kWaveSize - 1)].words[0]);
}
inline float shuffle_xor(float value, int mask) { return shuffle(value, emulator::thread() ^ mask); }
inline float fast_exp2(float x) { return exp2f(x); }
inline float fast_inverse(float x) { return 1 / x; }
inline void keep_work_above() {}
inline float fast_rsqrt(float x) { return rsqrtf(x); }
inline uint32_t pack_fp8(float a, float b, float c, float d) { return narrow_four(a, b, c, d); }
inline float to_float(Half x) { return widen(x); }

template <class T>
uint32_t pack(float low, float high, T) {
  T first, second;
  narrow(low, &first), narrow(high, &second);
  return first.bits | uint32_t{second.bits} << 16;
}

// The matrices that a wave's lanes hold between them: a lane's message has its part of a, then its part of b.
template <class T, int kColumns, class PlaceA, class PlaceB, class PlaceD>
void multiply_fragments(float* d, const emulator::Message& mine, PlaceA place_a, PlaceB place_b, PlaceD place_d) {
  constexpr int kOfA = 16 * 16 / kWaveSize, kOfB = 16 * kColumns / kWaveSize;
  static float a[16][16], b[16][kColumns];
  const emulator::Message* all = emulator::exchange(mine);
  const int self = threadIdx.x % kWaveSize;
  for (int lane = 0; self == 0 && lane < kWaveSize; ++lane) {  // Lane 0 resumes first, and gathers for all.
    const auto element = [&](int i) { return widen(T{static_cast<uint16_t>(all[lane].words[i / 2] >> i % 2 * 16)}); };
    for (int i = 0; i < kOfA; ++i) a[place_a(lane, i).row][place_a(lane, i).column] = element(i);
    for (int i = 0; i < kOfB; ++i) b[place_b(lane, i).row][place_b(lane, i).column] = element(kOfA + i);
  }
  for (int i = 0; i < 4; ++i) {
    const emulator::Place place = place_d(self, i);
    for (int k = 0; k < 16; ++k) d[i] += a[place.row][k] * b[k][place.column];
  }
}

#ifdef DITFUSE_MFMA

using Copy = uint4;
inline Copy start_copy(char*, const char* global, bool valid) {
  return valid ? *reinterpret_cast<const uint4*>(global) : uint4{};
}
inline void finish_copy(char* shared, Copy copy) { *reinterpret_cast<uint4*>(shared) = copy; }
inline void wait_for_copies() {}

inline uint32_t join_halves(uint32_t low, uint32_t high, bool last) {
  return last ? low >> 16 | (high & 0xffff0000u) : (low & 0xffffu) | high << 16;
}

template <class T>
void mfma_16x16x16(float (&d)[4], const uint32_t (&a)[2], const uint32_t (&b)[2], T) {
  multiply_fragments<T, 16>(d, {{a[0], a[1], b[0], b[1]}}, emulator::mfma_a, emulator::mfma_b, emulator::mfma_d);
}

#else

struct Copy {};
inline Copy start_copy(char* shared, const char* global, bool valid) {
  emulator::start_copy(shared, global, valid);
  return {};
}
inline void finish_copy(char*, Copy) {}
inline void wait_for_copies() { emulator::finish_copies(); }

inline void load_matrices(uint32_t (&r)[4], const char* row, bool transposed) {
  if (reinterpret_cast<uintptr_t>(row) % 16) emulator::fail("a misaligned ldmatrix");
  const emulator::Message* all = emulator::exchange({{}, row});
  uint16_t elements[8];
  for (int i = 0; i < 8; ++i) {
    const emulator::Place place = emulator::ldmatrix(threadIdx.x % kWaveSize, i, transposed);
    memcpy(elements + i, all[place.row].address + 2 * place.column, 2);
  }
  memcpy(r, elements, sizeof elements);
}
inline void ldmatrix_x4(uint32_t (&r)[4], const char* row) { load_matrices(r, row, false); }
inline void ldmatrix_x4_trans(uint32_t (&r)[4], const char* row) { load_matrices(r, row, true); }

template <class T>
void mma_m16n8k16(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1, T) {
  multiply_fragments<T, 8>(d, {{a[0], a[1], a[2], a[3], b0, b1}}, emulator::mma_a, emulator::mma_b, emulator::mma_c);
}

inline float from_e4m3(uint8_t bits) {
  if ((bits & 0x7f) == 0x7f) return NAN;
  const int exponent = bits >> 3 & 15, fraction = bits & 7;
  return (bits & 0x80 ? -1 : 1) * (exponent ? ldexpf(8 + fraction, exponent - 10) : ldexpf(fraction, -9));
}

// Of int8 into int32_t sums, or of e4m3 into float ones.
#define DITFUSE_FP8_MMA
template <class Sum>
void mma_m16n8k32(Sum* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  static Sum left[16][32], right[32][8];
  const emulator::Message* all = emulator::exchange({{a[0], a[1], a[2], a[3], b0, b1}});
  const int self = threadIdx.x % kWaveSize;
  for (int lane = 0; self == 0 && lane < kWaveSize; ++lane) {
    const auto element = [&](int i) -> Sum {
      const uint8_t bits = all[lane].words[i / 4] >> i % 4 * 8;
      return std::is_integral_v<Sum> ? static_cast<int8_t>(bits) : from_e4m3(bits);
    };
    using emulator::byte_mma_a, emulator::byte_mma_b;
    for (int i = 0; i < 16; ++i) left[byte_mma_a(lane, i).row][byte_mma_a(lane, i).column] = element(i);
    for (int i = 0; i < 8; ++i) right[byte_mma_b(lane, i).row][byte_mma_b(lane, i).column] = element(16 + i);
  }
  for (int i = 0; i < 4; ++i) {
    const emulator::Place place = emulator::mma_c(self, i);
    for (int k = 0; k < 32; ++k) d[i] += left[place.row][k] * right[k][place.column];
  }
}

#endif

}  // namespace ditfuse::gpu
