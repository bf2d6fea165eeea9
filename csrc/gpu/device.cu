// Selecting a GPU, and finding out whether this build can run on it.
#include "common/intrinsics.cuh"
#include "gpu/kernels.h"

namespace ditfuse::gpu {
namespace {
__global__ void nothing() {}
}  // namespace

const char* platform() { return kIsAmd ? "hip" : "cuda"; }

const char* describe_error(int error) {
  (void)cudaGetLastError();  // On ROCm the runtime is torch's, which must not find our error later.
  return cudaGetErrorString(static_cast<cudaError_t>(error));
}

int select_device(int device) { return cudaSetDevice(device); }

int probe(int device, bool* matrix_cores) {
  cudaFuncAttributes code;
  if (const int error = select_device(device)) return error;
  if (const int error = cudaFuncGetAttributes(&code, reinterpret_cast<const void*>(nothing))) return error;
  *matrix_cores = has_matrix_cores(code, device);
  return 0;
}

bool has_fp8_attention() {
  cudaFuncAttributes code;
  return cudaFuncGetAttributes(&code, reinterpret_cast<const void*>(nothing)) == 0 && has_fp8_mma(code);
}

}  // namespace ditfuse::gpu
