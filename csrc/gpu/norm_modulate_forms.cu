// norm_modulate.cu's formula, compiled for each form that the models use, so that nothing is decided at run time.
#include "gpu/rows.cuh"

namespace ditfuse::gpu {
namespace {

enum Form : unsigned {
  kResidual = 1 << 0,
  kGate = 1 << 1,
  kLayerNorm = 1 << 2,
  kRmsNorm = 1 << 3,
  kWeight = 1 << 4,
  kBias = 1 << 5,
  kScale = 1 << 6,
  kShift = 1 << 7,
  kFp8 = 1 << 8,
  kFp32Tables = 1 << 9,
  kFp32Affine = 1 << 10,  // the weight and the bias
  kIndex = 1 << 11,
  kInt8 = 1 << 12,
};

constexpr unsigned kModulated = kLayerNorm | kScale | kShift, kGated = kResidual | kGate;
constexpr unsigned kAffine = kLayerNorm | kWeight | kBias, kScaledRms = kRmsNorm | kWeight | kScale;

template <unsigned kForm>
struct Params {
  using Table = Vector<std::conditional_t<bool(kForm& kFp32Tables), float, BFloat16>>;
  using Affine = Vector<std::conditional_t<bool(kForm& kFp32Affine), float, BFloat16>>;
  Rows<Vector<BFloat16>> x, residual, stored;
  Output<(kForm & kInt8) ? DType::i8 : (kForm & kFp8) ? DType::fp8 : DType::bf16> out;
  Rows<Table> gate, scale, shift;
  const Affine *weight, *bias;
  Rows<int32_t> index;
  unsigned table_rows;
  float eps;
  unsigned run_length;
};

template <unsigned kForm, class Here>
__global__ void __launch_bounds__(Here::kThreads) norm_form_kernel(const Params<kForm> params) {
  constexpr int kHeld = Here::kHeld;
  const Here place(params.run_length);
  if (!place.exists) return;
  // A kernel cannot raise, so an index outside its table turns the token into NaN.
  unsigned row = place.run;
  bool poisoned = false;
  if constexpr (kForm & kIndex) {
    row = *params.index.at(place.batch, place.token, 0);
    poisoned = row >= params.table_rows;
    row = poisoned ? 0 : row;
  }
  const auto table = [&](const auto& rows, int i) {
    return widened(rows.at(place.batch, row, place.vector)[i * kLanes]);
  };

  Vector<BFloat16> x[kHeld], residual[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    x[i] = params.x.at(place)[i * kLanes];
    if constexpr (kForm & kResidual) residual[i] = params.residual.at(place)[i * kLanes];
  }
  Floats<kWide> y[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if constexpr (kForm & kResidual) {
      Floats<kWide> sum = widened(residual[i]), update = widened(x[i]), gate;
      if constexpr (kForm & kGate) gate = table(params.gate, i);
#pragma unroll
      for (int j = 0; j < kWide; ++j) {
        sum.at[j] += kForm & kGate ? update.at[j] * (poisoned ? NAN : gate.at[j]) : update.at[j];
      }
      x[i] = rounded<BFloat16>(sum);
    }
    y[i] = widened(x[i]);
  }
  // Only now: a store might alias the loads after it, and would hold each back for a round trip.
  if constexpr (kForm & kResidual) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) params.stored.at(place)[i * kLanes] = x[i];
  }

  if constexpr (kForm & kLayerNorm) {
    const float sum = fold_held(y, y[0].at[0], [](float a, float b) { return a + b; });
    const float mean = exact_token_mean<Here, 0>(sum);
    for_held(y, [&](float& value) { value -= mean; });
  }
  if constexpr (kForm & (kLayerNorm | kRmsNorm)) {
    float squares = 0;
    for_held(y, [&](float value) { squares += value * value; });
    const float variance = token_mean<Here, 1>(squares);
    const float factor = poisoned ? NAN : fast_rsqrt(variance + params.eps);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      Floats<kWide> weight, scale, offset;
      if constexpr (kForm & kWeight) weight = widened(params.weight[place.vector + i * kLanes]);
      if constexpr (kForm & kScale) scale = table(params.scale, i);
      if constexpr (kForm & kBias) offset = widened(params.bias[place.vector + i * kLanes]);
      if constexpr (kForm & kShift) offset = table(params.shift, i);
      static_assert(!(kForm & kBias) || !(kForm & (kScale | kShift)), "a bias is added last");
#pragma unroll
      for (int j = 0; j < kWide; ++j) {
        float gain = kForm & kWeight ? factor * weight.at[j] : factor;
        if constexpr (kForm & kScale) gain += gain * scale.at[j];
        y[i].at[j] = kForm & (kBias | kShift) ? y[i].at[j] * gain + offset.at[j] : y[i].at[j] * gain;
      }
    }
  }
  if constexpr (kForm & (kLayerNorm | kRmsNorm | kFp8 | kInt8)) params.out.write(place, y);
}

// The most rows that any table has.
int64_t table_rows(const NormArgs& args) {
  int64_t rows = args.gate.size[1];
  for (const View* table : {&args.scale, &args.shift}) rows = table->size[1] > rows ? table->size[1] : rows;
  return rows;
}

template <unsigned kForm, class FormWidths>
int launch_form(const NormArgs& args, void* stream) {
  using Table = typename Params<kForm>::Table;
  using Affine = typename Params<kForm>::Affine;
  using Row = Vector<BFloat16>;
  Addressing of;
  const Params<kForm> params = {of.rows<Row>(args.x),
                                of.rows<Row>(args.residual),
                                of.rows<Row>(args.residual_out),
                                {of, args.out, args.out_scales},
                                of.rows<Table>(args.gate),
                                of.rows<Table>(args.scale),
                                of.rows<Table>(args.shift),
                                of.row<Affine>(args.weight),
                                of.row<Affine>(args.bias),
                                of.rows<int32_t>(args.index),
                                unsigned(table_rows(args)),
                                args.eps};
  if (!of.fits) return kDoesNotFit;
  // This form has the most work for each byte, so it spreads a thread's fixed costs over more of them.
  // AMD's conversion to fp8 leaves no registers for that.
  constexpr int kMostHeld = kForm == (kModulated | kFp8) && !kIsAmd ? 16 : 10;
  return launch_rows<kMostHeld>(FormWidths{}, args.x, args.x.size[2], kForm & kIndex ? 1 : table_rows(args), params,
                                stream, [](auto name) { return norm_form_kernel<kForm, PlaceOf<decltype(name)>>; });
}

template <class FormWidths, unsigned... kForms>
struct Family {
  static int launch(unsigned form, const NormArgs& args, void* stream) {
    int result = kDoesNotFit;
    ((result = form == kForms ? launch_form<kForms, FormWidths>(args, stream) : result), ...);
    return result;
  }
};

// Each of these forms as it is, to fp8 and to int8, and the gated residual alone.
template <class FormWidths, unsigned kCommon, unsigned... kForms>
using Block = Family<FormWidths, kCommon | kGated, (kCommon | kForms)..., (kCommon | kForms | kFp8)...,
                     (kCommon | kForms | kInt8)...>;

template <class FormWidths, unsigned kCommon>
using WanBlock = Block<FormWidths, kCommon, kModulated, kGated | kAffine | kFp32Affine, kResidual | kModulated>;

using Wan = WanBlock<Widths<1536, 3072, 5120>, kFp32Tables>;
using WanByToken = WanBlock<Widths<3072>, kFp32Tables | kIndex>;
using Flux = Block<Widths<3072, 4096, 6144>, 0, kModulated, kGated | kModulated>;
using ZImage = Block<Widths<3840>, kFp32Tables, kScaledRms, kGated | kScaledRms>;
using Plain = Family<Widths<1536, 3072, 3840, 5120>, kRmsNorm | kWeight>;
using Quantise = Family<Widths<1536, 3072, 3840, 4096, 5120, 6144, 12288, 15360, 16384, 24576>, kFp8, kInt8>;
// int8 products have the activation in their epilogue, so a feed-forward layer's hidden rows come here.
using QuantiseHidden = Family<Widths<8960, 9216, 10240, 13824, 14336, 18432>, kInt8>;

}  // namespace

int specialised(const NormArgs& args, void* stream) {
  const auto tables = {&args.gate, &args.scale, &args.shift}, affine = {&args.weight, &args.bias};
  const bool normed = args.out.data && args.normalize, indexed = args.index.data && table_rows(args) > 1;
  bool fits = all_are(DType::bf16, {&args.x, &args.residual}) && !args.silu;
  fits &= args.x_norm == Norm::none && !args.x_weight.data;
  fits &= normed || !args.out.data || !args.residual.data;
  fits &= args.out.dtype != DType::i8 || args.group == kLanes * kWide;
  fits &= !indexed || args.index.dtype == DType::i32;
  for (const auto& views : {tables, affine}) fits &= all_are(DType::bf16, views) || all_are(DType::f32, views);
  for (const View* table : tables) fits &= !table->data || table->size[1] == table_rows(args);
  if (!fits) return kDoesNotFit;

  const auto flag = [](bool present, Form bit) { return present ? unsigned(bit) : 0; };
  const unsigned form = flag(args.residual.data, kResidual) | flag(args.gate.data, kGate) |
                        flag(normed, args.rms ? kRmsNorm : kLayerNorm) | flag(args.weight.data, kWeight) |
                        flag(args.bias.data, kBias) | flag(args.scale.data, kScale) | flag(args.shift.data, kShift) |
                        flag(args.out_scales.data, args.out.dtype == DType::i8 ? kInt8 : kFp8) |
                        flag(!all_are(DType::bf16, tables), kFp32Tables) |
                        flag(!all_are(DType::bf16, affine), kFp32Affine) | flag(indexed, kIndex);
  for (const auto launch : {Wan::launch, WanByToken::launch, Flux::launch, ZImage::launch, Plain::launch,
                            Quantise::launch, QuantiseHidden::launch}) {
    if (const int result = launch(form, args, stream); result != kDoesNotFit) return result;
  }
  return kDoesNotFit;
}

}  // namespace ditfuse::gpu
