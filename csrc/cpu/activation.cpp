// Bias and GELU, SwiGLU or GEGLU, in one pass.
#include "cpu/exponential.h"
#include "cpu/kernels.h"
#include "cpu/quantize.h"

namespace ditfuse::DITFUSE_ISA {
namespace {

template <class T, Vec (*kFunction)(Vec)>
void run(const ActivationArgs& args, Share share) {
  const int64_t tokens = args.x.size[1], width = args.x.size[2];
  float *const bias = share.scratch, *const values_bias = bias + share.scratch_pitch;
  float* const wide = values_bias + share.scratch_pitch;
  widen_row(args.bias.data, args.bias.dtype, width, 0, bias);
  widen_row(args.values_bias.data, args.values_bias.dtype, width, 0, values_bias);
  for (int64_t i = share.begin; i < share.end; ++i) {
    const int64_t batch = i / tokens, token = i % tokens;
    const T *x = row_of<T>(args.x, batch, token), *values = row_of<T>(args.values, batch, token);
    const auto write = [=](auto* out) {
      for_columns(width, [=](auto columns) {
        const Vec y = kFunction(columns.read(x) + columns.read(bias));
        columns.write(out, values ? y * (columns.read(values) + columns.read(values_bias)) : y);
      });
    };
    if (args.out_scales.data) {
      write(wide);
      int8_t* out = row_of<int8_t>(args.out, batch, token);
      *row_of<float>(args.out_scales, batch, token) = write_int8(wide, width, args.group, out);
    } else {
      write(row_of<T>(args.out, batch, token));
    }
  }
}

}  // namespace

void activation(const ActivationArgs& args, Share share) {
  with_type(args.x.dtype, [&](auto x) {
    using T = decltype(x);
    if (args.function == Nonlinearity::silu) return run<T, silu>(args, share);
    if (args.function == Nonlinearity::gelu_erf) return run<T, exact_gelu>(args, share);
    run<T, gelu>(args, share);
  });
}

}  // namespace ditfuse::DITFUSE_ISA
