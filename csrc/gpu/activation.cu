// Bias and GELU, SwiGLU or GEGLU, in one pass. One block a token.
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

template <int N>
DITFUSE_DEVICE void activate(Floats<N>& y, Nonlinearity function) {
  const auto apply = [&](auto of_one) {
#pragma unroll
    for (float& value : y.at) value = of_one(value);
  };
  if (function == Nonlinearity::silu) return apply([](float value) { return silu(value); });
  if (function == Nonlinearity::gelu_erf) return apply([](float value) { return exact_gelu(value); });
  apply([](float value) { return gelu(value); });
}

// kOut is fp8 or i8 for such a result, and otherwise unused.
template <class T, DType kOut, int N>
__global__ void __launch_bounds__(kMaxThreads) activation_kernel(const ActivationArgs args) {
  const unsigned tokens = args.x.size[1], batch = blockIdx.x / tokens, token = blockIdx.x % tokens;
  const T *x = row_of<T>(args.x, batch, token), *values = row_of<T>(args.values, batch, token);
  const auto result = [&](int64_t column) {
    Floats<N> y = biased(load<N>(x + column), args.bias, column);
    // Loaded first, so that it is on its way while the function is worked out.
    const Stored<T, N> stored = values ? load<N>(values + column) : Stored<T, N>{};
    activate(y, args.function);
    if (values) {
      const Floats<N> other = biased(stored, args.values_bias, column);
#pragma unroll
      for (int i = 0; i < N; ++i) y.at[i] *= other.at[i];
    }
    return y;
  };
  char* out = row_of(args.out, batch, token);
  if constexpr (kOut == DType::fp8 || kOut == DType::i8) {
    write_quantized<kOut, N>(result, args.x.size[2], args.group, out, row_of<float>(args.out_scales, batch, token));
  } else {
    for (int64_t column = threadIdx.x * N; column < args.x.size[2]; column += blockDim.x * N) {
      store(reinterpret_cast<T*>(out) + column, rounded<T>(result(column)));
    }
  }
}

template <class T, DType kOut = DType::f32>
int launch_for(const ActivationArgs& args, void* stream) {
  const bool wide = args.x.size[2] % kWide == 0 && rows_aligned(args.bias, 1) && rows_aligned(args.values_bias, 1) &&
                    rows_aligned(args.x, 3) && rows_aligned(args.values, 3) && rows_aligned(args.out, 3);
  // Equal turns, so that the last one does not leave most threads idle.
  const int64_t tasks = args.x.size[2] / (wide ? kWide : 1), turns = (tasks + kMaxThreads - 1) / kMaxThreads;
  return launch(wide ? activation_kernel<T, kOut, kWide> : activation_kernel<T, kOut, narrowest(kOut)>,
                args.x.size[0] * args.x.size[1], threads_for((tasks + turns - 1) / turns), 0, stream, args);
}

}  // namespace

// Python has checked what it does for norm_modulate.
int activation(const ActivationArgs& args, int variant, void* stream) {
  if (const int result = variant == kGeneral ? kDoesNotFit : specialised(args, stream); result != kDoesNotFit)
    return result;
  if (args.out.dtype == DType::i8) return launch_for<BFloat16, DType::i8>(args, stream);
  if (args.out.dtype == DType::fp8) return launch_for<BFloat16, DType::fp8>(args, stream);
  return with_type(args.x.dtype, [&](auto x) { return launch_for<decltype(x)>(args, stream); });
}

}  // namespace ditfuse::gpu
