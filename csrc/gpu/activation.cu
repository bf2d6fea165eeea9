// Bias and GELU, or bias and SwiGLU, in one pass. One block a token.
#include "gpu/kernels.h"
#include "gpu/rows.cuh"

namespace ditfuse::gpu {
namespace {

template <int N, class T>
DITFUSE_DEVICE Floats<N> biased(const Stored<T, N>& stored, const View& bias, int64_t column) {
  Floats<N> y = widened(stored);
  if (!bias.data) return y;
  const Floats<N> other = load_any<N>(bias.data, bias.dtype, column);
#pragma unroll
  for (int i = 0; i < N; ++i) y.at[i] += other.at[i];
  return y;
}

template <class T, bool kFp8, int N>
__global__ void __launch_bounds__(kMaxThreads) activation_kernel(const ActivationArgs args) {
  const unsigned tokens = args.x.size[1], batch = blockIdx.x / tokens, token = blockIdx.x % tokens;
  const T *x = row_of<T>(args.x, batch, token), *values = row_of<T>(args.values, batch, token);
  const auto for_results = [&](auto body) {
    for (int64_t column = threadIdx.x * N; column < args.x.size[2]; column += blockDim.x * N) {
      Floats<N> y = biased(load<N>(x + column), args.bias, column);
      if (values) {
        const Floats<N> other = biased(load<N>(values + column), args.values_bias, column);
#pragma unroll
        for (int i = 0; i < N; ++i) y.at[i] = silu(y.at[i]) * other.at[i];
      } else {
#pragma unroll
        for (float& value : y.at) value = gelu(value);
      }
      body(y, column);
    }
  };
  char* out = row_of(args.out, batch, token);
  if constexpr (kFp8) {
    // A row of any width is computed twice, first to find its largest value. The second time it is in the cache.
    float largest = 0;
    for_results([&](const Floats<N>& y, int64_t) {
#pragma unroll
      for (float value : y.at) largest = larger_magnitude(largest, value);
    });
    const float scale = fp8_scale(block_magnitude(largest));
    if (threadIdx.x == 0) *row_of<float>(args.out_scales, batch, token) = scale;
    for_results([&](const Floats<N>& y, int64_t column) { store_fp8(out + column, y, fast_inverse(scale)); });
  } else {
    for_results([&](const Floats<N>& y, int64_t column) { store(reinterpret_cast<T*>(out) + column, rounded<T>(y)); });
  }
}

template <class T, bool kFp8>
int launch_for(const ActivationArgs& args, void* stream) {
  const bool wide = args.x.size[2] % kWide == 0 && rows_aligned(args.bias, 1) && rows_aligned(args.values_bias, 1) &&
                    rows_aligned(args.x, 3) && rows_aligned(args.values, 3) && rows_aligned(args.out, 3);
  // Equal turns, so that the last one does not leave most threads idle.
  const int64_t tasks = args.x.size[2] / (wide ? kWide : 1), turns = (tasks + kMaxThreads - 1) / kMaxThreads;
  return launch(wide ? activation_kernel<T, kFp8, kWide> : activation_kernel<T, kFp8, 1>,
                args.x.size[0] * args.x.size[1], threads_for((tasks + turns - 1) / turns), 0, stream, args);
}

}  // namespace

// Python has checked that an fp8 result comes from bf16.
int activation(const ActivationArgs& args, int variant, void* stream) {
  if (const int result = variant == kGeneral ? kDoesNotFit : specialised(args, stream); result != kDoesNotFit)
    return result;
  if (args.out_scales.data) return launch_for<BFloat16, true>(args, stream);
  return with_type(args.x.dtype, [&](auto x) { return launch_for<decltype(x), false>(args, stream); });
}

}  // namespace ditfuse::gpu
