// activation.cu's formula for the models' forms, which have had their bias from the product before.
#include "gpu/rows.cuh"

namespace ditfuse::gpu {
namespace {

template <bool kFp8>
struct Params {
  Rows<Vector<BFloat16>> x, values;
  Output<kFp8 ? DType::fp8 : DType::bf16> out;
  unsigned run_length;
};

template <bool kSwiglu, bool kFp8, class Here>
__global__ void __launch_bounds__(Here::kThreads) activation_form_kernel(const Params<kFp8> params) {
  constexpr int kHeld = Here::kHeld;
  const Here place(params.run_length);
  if (!place.exists) return;
  Floats<kWide> y[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    y[i] = widened(params.x.at(place)[i * kLanes]);
    if constexpr (kSwiglu) {
      const Floats<kWide> values = widened(params.values.at(place)[i * kLanes]);
#pragma unroll
      for (int j = 0; j < kWide; ++j) y[i].at[j] = silu(y[i].at[j]) * values.at[j];
    }
  }
  if constexpr (!kSwiglu) for_held(y, [](float& value) { value = gelu(value); });
  params.out.write(place, y);
}

template <bool kFp8>
int launch_form(const ActivationArgs& args, void* stream) {
  using Row = Vector<BFloat16>;
  Addressing of;
  const Params<kFp8> params = {of.rows<Row>(args.x), of.rows<Row>(args.values), {of, args.out, args.out_scales}};
  if (!of.fits) return kDoesNotFit;
  const auto launch = [&](auto widths, auto kernel_for) {
    return launch_rows<9>(widths, args.x, args.x.size[2], 1, params, stream, kernel_for);
  };
  if (args.values.data) {
    return launch(Widths<9216, 10240, 12288, 18432>{},
                  [](auto name) { return activation_form_kernel<true, kFp8, PlaceOf<decltype(name)>>; });
  }
  return launch(Widths<8960, 12288, 13824, 14336>{},
                [](auto name) { return activation_form_kernel<false, kFp8, PlaceOf<decltype(name)>>; });
}

}  // namespace

int specialised(const ActivationArgs& args, void* stream) {
  if (args.x.dtype != DType::bf16 || args.bias.data || args.out.dtype == DType::i8) return kDoesNotFit;
  if (args.function != (args.values.data ? Nonlinearity::silu : Nonlinearity::gelu_tanh)) return kDoesNotFit;
  return args.out_scales.data ? launch_form<true>(args, stream) : launch_form<false>(args, stream);
}

}  // namespace ditfuse::gpu
