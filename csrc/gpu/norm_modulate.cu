// Gated residual, LayerNorm or RMSNorm, and modulation. One block a token, which holds the row in its registers.
#include "gpu/kernels.h"
#include "gpu/rows.cuh"

namespace ditfuse::gpu {
namespace {

// Vectors that a thread holds. Their loads overlap, which is what keeps the memory bus busy.
constexpr int kHeld = 4;

// A norm is (y - mean) * factor.
struct Normalizer {
  float mean = 0, factor = 1;
};

// for_all(body) calls body(values, column) for this thread's part of the row. Takes four slots from kSlot on.
template <int kSlot, class ForAll>
DITFUSE_DEVICE Normalizer normalizer_of(ForAll for_all, float width, bool rms, float eps) {
  float mean = 0;
  const auto own_sum = [&](auto term) {
    float sum = 0;
    for_all([&](const auto& y, int64_t) {
#pragma unroll
      for (float value : y.at) sum += term(value - mean);
    });
    return sum;
  };
  const auto plain = [](float deviation) { return deviation; };
  const auto squared = [](float deviation) { return deviation * deviation; };
  if (!rms) mean = block_sum<kSlot>(own_sum(plain)) / width;
  float variance = block_sum<kSlot + 1>(own_sum(squared)) / width;
  // Beside so small a spread the mean's rounding error would show: a constant row has no other. So take it out.
  if (!rms && mean * mean > variance) {
    mean += block_sum<kSlot + 2>(own_sum(plain)) / width;
    variance = block_sum<kSlot + 3>(own_sum(squared)) / width;
  }
  return {mean, rsqrtf(variance + eps)};
}

// The rows of one token. X is x's type and R the residual's, or X again without one.
template <class X, class R, bool kResidual, int N>
struct Token {
  const NormArgs& args;
  // A kernel cannot raise, so an index outside its table turns the token into NaN.
  float poison = 1;
  const X* x;
  const R* residual;
  const char *gate, *scale, *shift;
  char* out;
  R* stored;

  __device__ explicit Token(const NormArgs& args) : args(args) {
    const unsigned tokens = args.x.size[1], batch = blockIdx.x / tokens, token = blockIdx.x % tokens;
    x = row_of<X>(args.x, batch, token), residual = row_of<R>(args.residual, batch, token);
    out = row_of(args.out, batch, token), stored = row_of<R>(args.residual_out, batch, token);
    gate = table_row(args.gate, batch, token);
    scale = table_row(args.scale, batch, token);
    shift = table_row(args.shift, batch, token);
  }

  __device__ const char* table_row(const View& table, unsigned batch, unsigned token) {
    if (table.size[1] == 1) return row_of(table, batch, 0);
    const unsigned tokens = args.x.size[1];
    if (!args.index.data) return row_of(table, batch, token / (tokens / static_cast<unsigned>(table.size[1])));
    const int64_t row = integer_at(args.index, batch, token);
    if (row >= 0 && row < table.size[1]) return row_of(table, batch, row);
    poison = NAN;
    return row_of(table, batch, 0);
  }

  // Stores the new residual, and returns it as stored.
  __device__ Stored<R, N> add(const Stored<X, N>& update, const Stored<R, N>& before, Normalizer x_norm,
                              int64_t column) const {
    Floats<N> sum = widened(before), values = widened(update), gates;
    if (args.x_norm != Norm::none) normalize(values, x_norm);
    apply(values, args.x_weight.data, args.x_weight.dtype, column, [](float a, float b) { return a * b; });
    if (gate) gates = load_any<N>(gate, args.gate.dtype, column);
#pragma unroll
    for (int i = 0; i < N; ++i) sum.at[i] += values.at[i] * (gate ? gates.at[i] * poison : 1);
    const Stored<R, N> result = rounded<R>(sum);
    store(stored + column, result);
    return result;
  }

  // What is normed, for columns that no register holds.
  __device__ Floats<N> read_again(int64_t column) const {
    return widened(load<N>((kResidual ? stored : reinterpret_cast<const R*>(x)) + column));
  }

  __device__ static void normalize(Floats<N>& y, Normalizer norm) {
#pragma unroll
    for (float& value : y.at) value = (value - norm.mean) * norm.factor;
  }

  __device__ Floats<N> modulated(Floats<N> y, Normalizer norm, int64_t column) const {
    normalize(y, norm);
    apply(y, args.weight.data, args.weight.dtype, column, [](float a, float b) { return a * b; });
    apply(y, args.bias.data, args.bias.dtype, column, [](float a, float b) { return a + b; });
    apply(y, scale, args.scale.dtype, column, [](float a, float b) { return a * (1 + b); });
    apply(y, shift, args.shift.dtype, column, [](float a, float b) { return a + b; });
    if (args.silu) {
#pragma unroll
      for (float& value : y.at) value = silu(value);
    }
    return y;
  }

  template <class Combine>
  __device__ static void apply(Floats<N>& y, const char* row, DType dtype, int64_t column, Combine combine) {
    if (!row) return;
    const Floats<N> other = load_any<N>(row, dtype, column);
#pragma unroll
    for (int i = 0; i < N; ++i) y.at[i] = combine(y.at[i], other.at[i]);
  }
};

// kOut is fp8 or i8 for such a result, and otherwise unused.
template <class X, class R, bool kResidual, DType kOut, int N>
__global__ void __launch_bounds__(kMaxThreads, 1) norm_modulate_kernel(const NormArgs args) {
  const Token<X, R, kResidual, N> token(args);
  const int64_t width = args.x.size[2];
  const int first = threadIdx.x * N, step = blockDim.x * N, overflow = first + kHeld * step;
  const auto for_held = [&](auto body) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (first + i * step < width) body(i, first + i * step);
    }
  };

  Stored<R, N> held[kHeld];
  if constexpr (kResidual) {
    Stored<X, N> updates[kHeld];
    for_held(
        [&](int i, int column) { updates[i] = load<N>(token.x + column), held[i] = load<N>(token.residual + column); });
    const auto for_all_updates = [&](auto body) {
      for_held([&](int i, int column) { body(widened(updates[i]), column); });
#pragma unroll 1
      for (int64_t column = overflow; column < width; column += step) body(widened(load<N>(token.x + column)), column);
    };
    Normalizer x_norm;
    if (args.x_norm != Norm::none)
      x_norm = normalizer_of<4>(for_all_updates, width, args.x_norm == Norm::rms, args.x_eps);
    for_held([&](int i, int column) { held[i] = token.add(updates[i], held[i], x_norm, column); });
#pragma unroll 1
    for (int64_t column = overflow; column < width; column += step) {
      token.add(load<N>(token.x + column), load<N>(token.residual + column), x_norm, column);
    }
    if (!token.out) return;
  } else {
    for_held([&](int i, int column) { held[i] = load<N>(token.x + column); });
  }

  // Only rows wider than kMaxThreads * kHeld vectors overflow; those columns come from the cache on each pass.
  const auto for_all = [&](auto body) {
    for_held([&](int i, int column) { body(widened(held[i]), column); });
#pragma unroll 1
    for (int64_t column = overflow; column < width; column += step) body(token.read_again(column), column);
  };
  Normalizer norm;
  if (args.normalize) norm = normalizer_of<0>(for_all, width, args.rms, args.eps);
  norm.factor *= token.poison;
  if constexpr (kOut == DType::fp8 || kOut == DType::i8) {
    const unsigned tokens = args.x.size[1];
    float* scale = row_of<float>(args.out_scales, blockIdx.x / tokens, blockIdx.x % tokens);
    const auto result = [&](int64_t column) { return token.modulated(token.read_again(column), norm, column); };
    write_quantized<kOut, N>(result, width, args.group, token.out, scale);
  } else {
    X* out = reinterpret_cast<X*>(token.out);
    for_all(
        [&](const Floats<N>& y, int64_t column) { store(out + column, rounded<X>(token.modulated(y, norm, column))); });
  }
}

template <class X, class R, bool kResidual, DType kOut = DType::f32>
int launch_for(const NormArgs& args, void* stream) {
  bool wide = args.x.size[2] % kWide == 0 && rows_aligned(args.weight, 1) && rows_aligned(args.bias, 1) &&
              rows_aligned(args.x_weight, 1);
  const View* rows[] = {&args.x, &args.residual, &args.gate, &args.scale, &args.shift, &args.out, &args.residual_out};
  for (const View* view : rows) wide = wide && rows_aligned(*view, 3);
  const int64_t per_thread = kHeld * (wide ? kWide : 1);
  return launch(wide ? norm_modulate_kernel<X, R, kResidual, kOut, kWide>
                     : norm_modulate_kernel<X, R, kResidual, kOut, narrowest(kOut)>,
                args.x.size[0] * args.x.size[1], threads_for((args.x.size[2] + per_thread - 1) / per_thread), 0, stream,
                args);
}

template <DType kOut>
int launch_quantizing(const NormArgs& args, void* stream) {
  using X = BFloat16;
  return (args.residual.data ? launch_for<X, X, true, kOut> : launch_for<X, X, false, kOut>)(args, stream);
}

}  // namespace

// Python has checked that an 8-bit result comes from bf16, and that rows on their way to int8 are aligned.
int norm_modulate(const NormArgs& args, int variant, void* stream) {
  if (const int result = variant == kGeneral ? kDoesNotFit : specialised(args, stream); result != kDoesNotFit)
    return result;
  if (args.out_scales.data)
    return (args.out.dtype == DType::i8 ? launch_quantizing<DType::i8> : launch_quantizing<DType::fp8>)(args, stream);
  return with_type(args.x.dtype, [&](auto x) {
    using X = decltype(x);
    if (!args.residual.data) return launch_for<X, X, false>(args, stream);
    return with_type(args.residual.dtype, [&](auto r) { return launch_for<X, decltype(r), true>(args, stream); });
  });
}

}  // namespace ditfuse::gpu
