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
cudaError_t launch(void (*kernel)(Params), unsigned blocks, unsigned threads, int shared_bytes, void* stream,
                   const Params& params) {
  const void* entry = reinterpret_cast<const void*>(kernel);
#ifndef __HIP__
  if (shared_bytes > 48 * 1024) {
    const cudaError_t error = cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
    if (error != cudaSuccess) return error;
  }
#endif
  void* arguments[] = {const_cast<Params*>(&params)};
  return cudaLaunchKernel(entry, dim3(blocks), dim3(threads), arguments, shared_bytes,
                          static_cast<cudaStream_t>(stream));
}

#ifdef __HIP__

#define DITFUSE_MFMA
constexpr const char* kPlatform = "hip";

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

DITFUSE_DEVICE float shuffle_xor(float value, int mask) { return __shfl_xor(value, mask); }
DITFUSE_DEVICE float shuffle(float value, int lane) { return __shfl(value, lane); }
DITFUSE_DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DITFUSE_DEVICE float fast_inverse(float x) { return __builtin_amdgcn_rcpf(x); }
DITFUSE_DEVICE float to_float(Half x) { return bit_cast<_Float16>(x); }

DITFUSE_DEVICE uint32_t pack(float low, float high, Half) {
  return bit_cast<uint16_t>(static_cast<_Float16>(low)) | uint32_t{bit_cast<uint16_t>(static_cast<_Float16>(high))}
                                                              << 16;
}

DITFUSE_DEVICE uint32_t pack(float low, float high, BFloat16) {
  BFloat16 first, second;
  narrow(low, &first), narrow(high, &second);
  return first.bits | uint32_t{second.bits} << 16;
}

// These GPUs have no 16-byte asynchronous copy in common, so it is an ordinary load and store.
DITFUSE_DEVICE void copy_async(char* shared, const char* global, bool valid) {
  *reinterpret_cast<uint4*>(shared) = valid ? *reinterpret_cast<const uint4*>(global) : make_uint4(0, 0, 0, 0);
}
DITFUSE_DEVICE void wait_for_copies() {}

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

constexpr const char* kPlatform = "cuda";
constexpr int kWaveSize = 32;

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#define DITFUSE_MATRIX_CORES
#endif

// Asks about the code that will run, not the GPU: PTX built for an older one has no such instructions.
inline bool has_matrix_cores(const cudaFuncAttributes& code, int) { return code.ptxVersion >= 80; }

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

DITFUSE_DEVICE uint32_t shared_address(const char* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts copying 16 bytes, or zeros if not valid. They may be used after wait_for_copies and a barrier.
DITFUSE_DEVICE void copy_async(char* shared, const char* global, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(valid ? 16 : 0)
               : "memory");
}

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
#endif

#endif

}  // namespace ditfuse::gpu
