// A wrapper for each instruction that only Hopper (sm_90a) has. The host emulator replaces this file.
#pragma once

#include "common/descriptors.h"
#include "common/tiles.cuh"

#if !defined(__HIP__) && CUDART_VERSION >= 12000
#define DITFUSE_HOPPER

#include <cuda.h>

namespace ditfuse::gpu {

using TensorMap = CUtensorMap;

// For copying boxes of 16-bit elements with the 128-byte swizzle. Axes go from the innermost, whose stride is left out.
inline int encode_tensor_map(TensorMap* map, void* data, const uint64_t (&sizes)[4], const uint64_t (&strides)[3],
                             const uint32_t (&box)[4]) {
  // Looked up, so that the module links no driver and imports on a machine that has none.
  static const auto encode = [] {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr);
#else
    cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault, nullptr);
#endif
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  if (!encode) return cudaErrorInsufficientDriver;
  const uint32_t steps[] = {1, 1, 1, 1};
  const CUresult result =
      encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, data, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define DITFUSE_WGMMA

// An mbarrier. A phase ends when its arrivals are in, and all the bytes that they announced.
using Barrier = uint64_t;

DITFUSE_DEVICE void init_barrier(Barrier* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

DITFUSE_DEVICE void arrive(Barrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

DITFUSE_DEVICE void arrive_expecting(Barrier* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

// Until the phase of this parity has ended. On a new barrier, that of parity 1 counts as ended.
DITFUSE_DEVICE void wait_for_phase(Barrier* barrier, int parity) {
  asm volatile(
      "{ .reg .pred ended;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
      "@!ended bra again; }" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

// Starts copying the box at these coordinates, with zeros for what lies outside the tensor.
DITFUSE_DEVICE void start_box_copy(char* shared, const TensorMap* map, Barrier* barrier, int x, int y, int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.tile.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], "
      "[%2];" ::"r"(shared_address(shared)),
      "l"(map), "r"(shared_address(barrier)), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

// Makes this thread's ordinary writes to shared memory visible to the copy engine and to wgmma.
DITFUSE_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Tells the compiler so. It keeps wgmma asynchronous only across branches that a whole warp takes.
DITFUSE_DEVICE int same_in_warp(int value) { return __shfl_sync(0xffffffffu, value, 0); }

DITFUSE_DEVICE void sync_named(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

DITFUSE_DEVICE void arrive_named(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

template <int kRegisters>
DITFUSE_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
DITFUSE_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Comes between ordinary writes to registers and a wgmma that uses them.
DITFUSE_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DITFUSE_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until at most this many of the latest groups are unfinished.
template <int kPending>
DITFUSE_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler takes a wgmma for finished when it is issued. This keeps it from moving a use across a fence or wait.
DITFUSE_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DITFUSE_DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

#define DITFUSE_TILE(t) \
  "+f"(t.at[0]), "+f"(t.at[1]), "+f"(t.at[2]), "+f"(t.at[3]), "+f"(t.at[4]), "+f"(t.at[5]), "+f"(t.at[6]), "+f"(t.at[7])
#define DITFUSE_FOUR_TILES(d) DITFUSE_TILE((d)[0]), DITFUSE_TILE((d)[1]), DITFUSE_TILE((d)[2]), DITFUSE_TILE((d)[3])
#define DITFUSE_FIRST_32                                               \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18," \
  "%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define DITFUSE_FIRST_64                                                              \
  DITFUSE_FIRST_32                                                                    \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51," \
  "%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define DITFUSE_LEFT(a) "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3])

// Each starts d (64 x N) += a (64 x 16) b (16 x N) on a warpgroup, whose warps hold 16 rows each.
// In the first, both are in shared memory, b transposed, and d is overwritten unless `add`. In the others, a is in
// registers.
#define DITFUSE_WGMMA_FOR(T, types)                                                                                 \
  DITFUSE_DEVICE void wgmma(Sums(&d)[8], uint64_t a, uint64_t b, bool add, T) {                                     \
    asm volatile(                                                                                                   \
        "{ .reg .pred add; setp.ne.b32 add, %66, 0;"                                                                \
        "wgmma.mma_async.sync.aligned.m64n128k16.f32" types " {" DITFUSE_FIRST_64 "}, %64, %65, add, 1, 1, 0, 0; }" \
        : DITFUSE_FOUR_TILES(d), DITFUSE_FOUR_TILES(d + 4)                                                          \
        : "l"(a), "l"(b), "r"(int{add}));                                                                           \
  }                                                                                                                 \
  DITFUSE_DEVICE void wgmma(Sums(&d)[8], const Operand& a, uint64_t b, T) {                                         \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32" types " {" DITFUSE_FIRST_64                          \
                 "}, {%64,%65,%66,%67}, %68, 1, 1, 1, 1;"                                                           \
                 : DITFUSE_FOUR_TILES(d), DITFUSE_FOUR_TILES(d + 4)                                                 \
                 : DITFUSE_LEFT(a), "l"(b));                                                                        \
  }                                                                                                                 \
  DITFUSE_DEVICE void wgmma(Sums(&d)[4], const Operand& a, uint64_t b, T) {                                         \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32" types " {" DITFUSE_FIRST_32                           \
                 "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 1;"                                                           \
                 : DITFUSE_FOUR_TILES(d)                                                                            \
                 : DITFUSE_LEFT(a), "l"(b));                                                                        \
  }

DITFUSE_WGMMA_FOR(Half, ".f16.f16")
DITFUSE_WGMMA_FOR(BFloat16, ".bf16.bf16")

#endif

}  // namespace ditfuse::gpu

#endif
