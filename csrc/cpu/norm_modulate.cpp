// Gated residual, LayerNorm or RMSNorm, and modulation. A row is read from memory once, then worked on in cache.
#include "cpu/exponential.h"
#include "cpu/kernels.h"
#include "cpu/moments.h"
#include "cpu/quantize.h"

namespace ditfuse::DITFUSE_ISA {
namespace {

// The row of a modulation table that serves this token, or null without a table.
const char* table_row(const NormArgs& args, const View& table, int64_t batch, int64_t token) {
  if (!table.data) return nullptr;
  if (table.size[1] == 1) return row_of(table, batch, 0);
  if (!args.index.data) return row_of(table, batch, token / (args.x.size[1] / table.size[1]));
  return row_of(table, batch, integer_at(args.index, batch, token));
}

// Weight, bias, scale and shift folded into one multiplier and one addend, and x's weight into the gate, in fp32.
// Neighbouring tokens nearly always share their table rows, so these are rarely rebuilt.
class Coefficients {
 public:
  float *const gate, *const multiplier, *const addend;

  Coefficients(const NormArgs& args, float* scratch, int64_t pitch)
      : gate(scratch),
        multiplier(scratch + pitch),
        addend(scratch + 2 * pitch),
        weight_(scratch + 3 * pitch),
        bias_(scratch + 4 * pitch),
        x_weight_(scratch + 5 * pitch),
        args_(args),
        width_(args.x.size[2]) {
    widen_row(args.weight.data, args.weight.dtype, width_, 1, weight_);
    widen_row(args.bias.data, args.bias.dtype, width_, 0, bias_);
    if (args.x_weight.data) widen_row(args.x_weight.data, args.x_weight.dtype, width_, 1, x_weight_);
  }

  void move_to(int64_t batch, int64_t token) {
    const char* gate_row = table_row(args_, args_.gate, batch, token);
    const char* scale_row = table_row(args_, args_.scale, batch, token);
    const char* shift_row = table_row(args_, args_.shift, batch, token);
    if (empty_ || gate_row != gate_row_) {
      widen_row(gate_row, args_.gate.dtype, width_, 1, gate);
      if (args_.x_weight.data) {
        for_columns(width_,
                    [this](auto columns) { columns.write(gate, columns.read(gate) * columns.read(x_weight_)); });
      }
    }
    if (empty_ || scale_row != scale_row_ || shift_row != shift_row_) {
      widen_row(scale_row, args_.scale.dtype, width_, 0, multiplier);
      widen_row(shift_row, args_.shift.dtype, width_, 0, addend);
      for_columns(width_, [this](auto columns) {
        const Vec factor = columns.read(multiplier) + splat(1);
        columns.write(multiplier, columns.read(weight_) * factor);
        columns.write(addend, fma(columns.read(bias_), factor, columns.read(addend)));
      });
    }
    gate_row_ = gate_row, scale_row_ = scale_row, shift_row_ = shift_row, empty_ = false;
  }

 private:
  float *const weight_, *const bias_, *const x_weight_;
  const NormArgs& args_;
  const int64_t width_;
  const char *gate_row_ = nullptr, *scale_row_ = nullptr, *shift_row_ = nullptr;
  bool empty_ = true;
};

// A row, and the same row of the next token. Each pass prefetches one such, which keeps memory evenly busy.
template <class T>
struct Row {
  T* now;
  const T* next;
  Row(const View& view, int64_t batch, int64_t token)
      : now(row_of<T>(view, batch, token)), next(following(now, view)) {}
  explicit Row(T* scratch) : now(scratch), next(scratch) {}
};

template <class In, class X>
Moments moments_of(const In* y, int64_t width, bool rms, const X* next_x) {
  const Sums sums = fold_columns(width, Sums{}, [=](auto columns, Sums total) {
    columns.prefetch(next_x);
    return total.with(columns.read(y));
  });
  if (rms) return {0, sum(sums.squares) / width};
  return central_moments(sums, width, [=](float centre) { return sums_about(centre, y, width); });
}

template <class X, class R>
void add_gated(Row<R> residual, Row<X> x, const NormArgs& args, const float* gate, Row<R> out) {
  const int64_t width = args.x.size[2];
  const auto add = [=](auto update) {
    for_columns(width, [=](auto columns) {
      columns.prefetch(residual.next), columns.prefetch(out.next);
      columns.write(out.now, fma(columns.read(gate), update(columns.read(x.now)), columns.read(residual.now)));
    });
  };
  if (args.x_norm == Norm::none) return add([](Vec v) { return v; });
  const Moments moments = moments_of(x.now, width, args.x_norm == Norm::rms, x.next);
  const Vec mean = splat(moments.mean), factor = splat(1 / sqrtf(moments.variance + args.x_eps));
  add([=](Vec v) { return (v - mean) * factor; });
}

template <class In, class X, class Out>
void normalize(const In* y, const NormArgs& args, const Coefficients& coefficients, const X* next_x, Row<Out> out) {
  const int64_t width = args.x.size[2];
  const Moments moments = args.normalize ? moments_of(y, width, args.rms, next_x) : Moments{};
  const Vec mean = splat(moments.mean), factor = splat(args.normalize ? 1 / sqrtf(moments.variance + args.eps) : 1);
  const float *multiplier = coefficients.multiplier, *addend = coefficients.addend;
  const bool is_first_pass = !args.normalize;
  const auto modulated = [=](auto columns) {
    columns.prefetch(out.next);
    if (is_first_pass) columns.prefetch(next_x);
    return fma((columns.read(y) - mean) * factor, columns.read(multiplier), columns.read(addend));
  };
  if (args.silu) return for_columns(width, [=](auto columns) { columns.write(out.now, silu(modulated(columns))); });
  for_columns(width, [=](auto columns) { columns.write(out.now, modulated(columns)); });
}

template <class X, class R>
void run(const NormArgs& args, Share share) {
  const int64_t tokens = args.x.size[1], width = args.x.size[2];
  Coefficients coefficients(args, share.scratch, share.scratch_pitch);
  const Row<float> wide(share.scratch + (kNormScratchRows - 1) * share.scratch_pitch);
  for (int64_t i = share.begin; i < share.end; ++i) {
    const int64_t batch = i / tokens, token = i % tokens;
    coefficients.move_to(batch, token);
    const Row<X> x(args.x, batch, token);
    const auto write = [&](const auto* y) {
      if (!args.out_scales.data) return normalize(y, args, coefficients, x.next, Row<X>(args.out, batch, token));
      normalize(y, args, coefficients, x.next, wide);
      int8_t* out = row_of<int8_t>(args.out, batch, token);
      *row_of<float>(args.out_scales, batch, token) = write_int8(wide.now, width, args.group, out);
    };
    if (!args.residual.data) {
      write(x.now);
      continue;
    }
    const Row<R> residual(args.residual, batch, token), stored(args.residual_out, batch, token);
    add_gated(residual, x, args, coefficients.gate, stored);
    if (args.out.data) write(stored.now);
  }
}

}  // namespace

void norm_modulate(const NormArgs& args, Share share) {
  with_type(args.x.dtype, [&](auto x) {
    with_type(args.residual.dtype, [&](auto residual) { run<decltype(x), decltype(residual)>(args, share); });
  });
}

}  // namespace ditfuse::DITFUSE_ISA
