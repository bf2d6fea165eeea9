// All that differs between CUDA and HIP, a wrapper for each instruction. The host emulator replaces this file alone.
#pragma once

#include <cuda_runtime.h>

#include "common/float16.h"

#define DITFUSE_DEVICE static __device__ __forceinline__

namespace ditfuse::gpu {

DITFUSE_DEVICE char* dynamic_shared() {
  extern __shared__ uint4 memory[];
  return reinterpret_cast<char*>(memory);
}

template <class Params>
cudaError_t launch(void (*kernel)(Params), dim3 blocks, dim3 threads, int shared_bytes, void* stream,
                   const Params& params) {
  const void* entry = reinterpret_cast<const void*>(kernel);
#ifndef __HIP__
  if (shared_bytes > 48 * 1024) {
    const cudaError_t error = cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
    if (error != cudaSuccess) return error;
  }
#endif
  void* arguments[] = {const_cast<Params*>(&params)};
  return cudaLaunchKernel(entry, blocks, threads, arguments, shared_bytes, static_cast<cudaStream_t>(stream));
}

#ifdef __HIP__

#define DITFUSE_MFMA
constexpr bool kIsAmd = true;

// Leaves registers for two waves on each SIMD, so that one's softmax hides behind the other's products.
#define DITFUSE_ATTENTION_BOUNDS(threads) __launch_bounds__(threads, 2)

// Right in device code only: the host is compiled once for GPUs of both widths.
#ifdef __GFX9__
constexpr int kWaveSize = 64;
#else
constexpr int kWaveSize = 32;
#endif

#if !defined(__HIP_DEVICE_COMPILE__) || defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
#define DITFUSE_MATRIX_CORES
#endif

inline bool has_matrix_cores(const cudaFuncAttributes&, int device) {
  cudaDeviceProp properties;
  if (cudaGetDeviceProperties(&properties, device) != cudaSuccess) return false;
  const auto is = [&](const char* name) { return strncmp(properties.gcnArchName, name, 6) == 0; };
  return is("gfx90a") || is("gfx942") || is("gfx950");
}

inline bool has_fp8_mma(const cudaFuncAttributes&) { return false; }

DITFUSE_DEVICE float shuffle_xor(float value, int mask) { return __shfl_xor(value, mask); }
DITFUSE_DEVICE float shuffle(float value, int lane) { return __shfl(value, lane); }
DITFUSE_DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DITFUSE_DEVICE float fast_inverse(float x) { return __builtin_amdgcn_rcpf(x); }
DITFUSE_DEVICE float fast_rsqrt(float x) { return __builtin_amdgcn_rsqf(x); }
DITFUSE_DEVICE float to_float(Half x) { return bit_cast<_Float16>(x); }

DITFUSE_DEVICE uint32_t pack_fp8(float a, float b, float c, float d) {
#ifdef __gfx950__  // gfx942 has the instruction too, but for another fp8 format.
  return __builtin_amdgcn_cvt_pk_fp8_f32(c, d, __builtin_amdgcn_cvt_pk_fp8_f32(a, b, 0, false), true);
#else
  return narrow_four(a, b, c, d);
#endif
}

DITFUSE_DEVICE uint32_t pack(float low, float high, Half) {
  return bit_cast<uint16_t>(static_cast<_Float16>(low)) | uint32_t{bit_cast<uint16_t>(static_cast<_Float16>(high))}
                                                              << 16;
}

DITFUSE_DEVICE uint32_t pack(float low, float high, BFloat16) {
  BFloat16 first, second;
  narrow(low, &first), narrow(high, &second);
  return first.bits | uint32_t{second.bits} << 16;
}

// These GPUs have no 16-byte asynchronous copy in common, so one waits in registers while other work goes on.
using Copy = uint4;
DITFUSE_DEVICE Copy start_copy(char*, const char* global, bool valid) {
  return valid ? *reinterpret_cast<const uint4*>(global) : make_uint4(0, 0, 0, 0);
}
DITFUSE_DEVICE void finish_copy(char* shared, Copy copy) { *reinterpret_cast<uint4*>(shared) = copy; }
DITFUSE_DEVICE void wait_for_copies() {}
// Clang would move the products that should hide a copy to after the wait for it.
DITFUSE_DEVICE void keep_work_above() { __builtin_amdgcn_sched_barrier(0); }

// The last two bytes of each, or the first two.
DITFUSE_DEVICE uint32_t join_halves(uint32_t low, uint32_t high, bool last) {
  return __builtin_amdgcn_perm(high, low, last ? 0x07060302u : 0x05040100u);
}

#ifdef DITFUSE_MATRIX_CORES
template <class T>
using Four = T __attribute__((ext_vector_type(4)));

// d += a b, all 16 x 16.
template <class T>
DITFUSE_DEVICE void mfma_16x16x16(float (&d)[4], const uint32_t (&a)[2], const uint32_t (&b)[2], T) {
  const uint64_t a_bits = a[0] | uint64_t{a[1]} << 32, b_bits = b[0] | uint64_t{b[1]} << 32;
  Four<float> sum = {d[0], d[1], d[2], d[3]};
  if constexpr (__is_same(T, Half)) {
    sum = __builtin_amdgcn_mfma_f32_16x16x16f16(bit_cast<Four<_Float16>>(a_bits), bit_cast<Four<_Float16>>(b_bits), sum,
                                                0, 0, 0);
  } else {
    sum = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bit_cast<Four<short>>(a_bits), bit_cast<Four<short>>(b_bits), sum,
                                                    0, 0, 0);
  }
  for (int i = 0; i < 4; ++i) d[i] = sum[i];
}
#endif

#else

constexpr bool kIsAmd = false;
constexpr int kWaveSize = 32;

#define DITFUSE_ATTENTION_BOUNDS(threads) __launch_bounds__(threads)

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#define DITFUSE_MATRIX_CORES
#endif

// Asks about the code that will run, not the GPU: PTX built for an older one has no such instructions.
inline bool has_matrix_cores(const cudaFuncAttributes& code, int) { return code.ptxVersion >= 80; }

inline bool has_fp8_mma(const cudaFuncAttributes& code) { return CUDART_VERSION >= 12040 && code.ptxVersion >= 89; }

DITFUSE_DEVICE float shuffle_xor(float value, int mask) { return __shfl_xor_sync(0xffffffffu, value, mask); }
DITFUSE_DEVICE float shuffle(float value, int lane) { return __shfl_sync(0xffffffffu, value, lane); }

DITFUSE_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DITFUSE_DEVICE float fast_inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DITFUSE_DEVICE float fast_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DITFUSE_DEVICE uint32_t pack_fp8(float a, float b, float c, float d) {
#if __CUDA_ARCH__ >= 900 || (__CUDA_ARCH__ >= 890 && CUDART_VERSION >= 12010)
  uint32_t bits;
  asm("{ .reg .b16 low, high;"
      "  cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      "  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "  mov.b32 %0, {low, high}; }"
      : "=r"(bits)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return bits;
#else
  return narrow_four(a, b, c, d);
#endif
}

DITFUSE_DEVICE float to_float(Half x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

template <class T>
DITFUSE_DEVICE uint32_t pack(float low, float high, T) {
  T first, second;
  narrow(low, &first), narrow(high, &second);
  return first.bits | uint32_t{second.bits} << 16;
}

#ifdef DITFUSE_MATRIX_CORES
DITFUSE_DEVICE uint32_t pack(float low, float high, Half) {
  uint32_t bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

DITFUSE_DEVICE uint32_t pack(float low, float high, BFloat16) {
  uint32_t bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

#define DITFUSE_MAX_INSTRUCTIONS
DITFUSE_DEVICE float larger_magnitude(float largest, float value) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabsf(value)));
  return largest;
}
DITFUSE_DEVICE uint32_t max_of_32_lanes(uint32_t bits) { return __reduce_max_sync(0xffffffffu, bits); }

DITFUSE_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts copying 16 bytes, or zeros if not valid. They may be used after finish_copy, wait_for_copies and a barrier.
struct Copy {};
DITFUSE_DEVICE Copy start_copy(char* shared, const char* global, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(valid ? 16 : 0)
               : "memory");
  return {};
}

DITFUSE_DEVICE void finish_copy(char*, Copy) {}
DITFUSE_DEVICE void keep_work_above() {}
DITFUSE_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Four 8 x 8 matrices. Lane l supplies the address of row l % 8 of matrix l / 8.
DITFUSE_DEVICE void ldmatrix_x4(uint32_t (&r)[4], const char* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(row))
               : "memory");
}

DITFUSE_DEVICE void ldmatrix_x4_trans(uint32_t (&r)[4], const char* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(row))
               : "memory");
}

// d (16 x 8) += a (16 x 16) b (16 x 8)
DITFUSE_DEVICE void mma_m16n8k16(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1, Half) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DITFUSE_DEVICE void mma_m16n8k16(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1, BFloat16) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// d (16 x 8) += a (16 x 32) b (32 x 8), in int8.
DITFUSE_DEVICE void mma_m16n8k32(int32_t* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

#if CUDART_VERSION >= 12040 && (!defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 890)
#define DITFUSE_FP8_MMA
// The same in e4m3.
DITFUSE_DEVICE void mma_m16n8k32(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
#endif
#endif

#endif

}  // namespace ditfuse::gpu
