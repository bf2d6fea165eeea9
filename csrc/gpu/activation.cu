// Bias and GELU, or bias and SwiGLU, in one pass. One block a token.
#include "common/reductions.cuh"
#include "common/vectors.cuh"
#include "gpu/kernels.h"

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

template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads) activation_kernel(const ActivationArgs args) {
  const unsigned tokens = args.x.size[1], batch = blockIdx.x / tokens, token = blockIdx.x % tokens;
  const T *x = row_of<T>(args.x, batch, token), *values = row_of<T>(args.values, batch, token);
  T* out = row_of<T>(args.out, batch, token);
  for (int64_t column = threadIdx.x * N; column < args.x.size[2]; column += blockDim.x * N) {
    Floats<N> y = biased(load<N>(x + column), args.bias, column);
    if (values) {
      const Floats<N> other = biased(load<N>(values + column), args.values_bias, column);
#pragma unroll
      for (int i = 0; i < N; ++i) y.at[i] = times_sigmoid(y.at[i], y.at[i]) * other.at[i];
    } else {
#pragma unroll
      for (float& v : y.at) v = times_sigmoid(v, v * (kGeluLinear + kGeluCubic * v * v));
    }
    store(out + column, rounded<T>(y));
  }
}

}  // namespace

int activation(const ActivationArgs& args, void* stream) {
  const bool wide = args.x.size[2] % kWide == 0 && rows_aligned(args.bias, 1) && rows_aligned(args.values_bias, 1) &&
                    rows_aligned(args.x, 3) && rows_aligned(args.values, 3) && rows_aligned(args.out, 3);
  // Equal turns, so that the last one does not leave most threads idle.
  const int64_t tasks = args.x.size[2] / (wide ? kWide : 1), turns = (tasks + kMaxThreads - 1) / kMaxThreads;
  return with_type(args.x.dtype, [&](auto x) {
    return launch(wide ? activation_kernel<decltype(x), kWide> : activation_kernel<decltype(x), 1>,
                  args.x.size[0] * args.x.size[1], threads_for((tasks + turns - 1) / turns), 0, stream, args);
  });
}

}  // namespace ditfuse::gpu
