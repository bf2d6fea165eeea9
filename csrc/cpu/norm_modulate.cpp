// Gated residual, LayerNorm or RMSNorm, and modulation. A row is read from memory once, then worked on in cache.
#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace ditfuse::DITFUSE_ISA {
namespace {

// The row of a modulation table that serves this token, or null without a table.
const char* table_row(const NormArgs& args, const View& table, int64_t batch, int64_t token) {
  if (!table.data) return nullptr;
  if (table.size[1] == 1) return row_of(table, batch, 0);
  if (!args.index.data) return row_of(table, batch, token / (args.x.size[1] / table.size[1]));
  if (args.index.dtype == DType::i32) return row_of(table, batch, *row_of<int32_t>(args.index, batch, token));
  return row_of(table, batch, *row_of<int64_t>(args.index, batch, token));
}

// Weight, bias, scale and shift folded into one multiplier and one addend, and the gate, all in fp32.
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
        args_(args),
        width_(args.x.size[2]) {
    widen_row(args.weight.data, args.weight.dtype, width_, 1, weight_);
    widen_row(args.bias.data, args.bias.dtype, width_, 0, bias_);
  }

  void move_to(int64_t batch, int64_t token) {
    const char* gate_row = table_row(args_, args_.gate, batch, token);
    const char* scale_row = table_row(args_, args_.scale, batch, token);
    const char* shift_row = table_row(args_, args_.shift, batch, token);
    if (empty_ || gate_row != gate_row_) widen_row(gate_row, args_.gate.dtype, width_, 1, gate);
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
  float *const weight_, *const bias_;
  const NormArgs& args_;
  const int64_t width_;
  const char *gate_row_ = nullptr, *scale_row_ = nullptr, *shift_row_ = nullptr;
  bool empty_ = true;
};

template <class X, class R>
void add_gated(const R* residual, const X* x, const float* gate, int64_t width, R* out) {
  for_columns(width, [=](auto columns) {
    columns.write(out, fma(columns.read(gate), columns.read(x), columns.read(residual)));
  });
}

template <class In, class Out>
void normalize(const In* x, const NormArgs& args, const Coefficients& coefficients, float* wide, Out* out) {
  const int64_t width = args.x.size[2];
  const bool rms = args.rms;
  const float first_sum = sum_columns(width, [=](auto columns, Vec total) {
    const Vec v = columns.read(x);
    columns.write(wide, v);
    return fma(v, rms ? v : splat(1), total);
  });
  const float mean = rms ? 0 : first_sum / width;
  const Vec centre = splat(mean);
  // Around the mean: E[x^2] - E[x]^2 cancels badly when the mean is large.
  const float squares = rms ? first_sum : sum_columns(width, [=](auto columns, Vec total) {
    const Vec v = columns.read(wide, mean) - centre;
    return fma(v, v, total);
  });
  const Vec inverse_deviation = splat(1 / sqrtf(squares / width + args.eps));
  const float *multiplier = coefficients.multiplier, *addend = coefficients.addend;
  for_columns(width, [=](auto columns) {
    const Vec normed = (columns.read(wide) - centre) * inverse_deviation;
    columns.write(out, fma(normed, columns.read(multiplier), columns.read(addend)));
  });
}

template <class X, class R>
void run(const NormArgs& args, Share share) {
  const int64_t tokens = args.x.size[1], width = args.x.size[2];
  float* wide = share.scratch;
  Coefficients coefficients(args, share.scratch + share.scratch_pitch, share.scratch_pitch);
  for (int64_t i = share.begin; i < share.end; ++i) {
    const int64_t batch = i / tokens, token = i % tokens;
    coefficients.move_to(batch, token);
    const X* x = row_of<X>(args.x, batch, token);
    X* out = row_of<X>(args.out, batch, token);
    if (!args.residual.data) {
      normalize(x, args, coefficients, wide, out);
      continue;
    }
    R* stored = row_of<R>(args.residual_out, batch, token);
    add_gated(row_of<R>(args.residual, batch, token), x, coefficients.gate, width, stored);
    if (out) normalize(stored, args, coefficients, wide, out);
  }
}

}  // namespace

void norm_modulate(const NormArgs& args, Share share) {
  with_type(args.x.dtype, [&](auto x) {
    with_type(args.residual.dtype, [&](auto residual) { run<decltype(x), decltype(residual)>(args, share); });
  });
}

}  // namespace ditfuse::DITFUSE_ISA
