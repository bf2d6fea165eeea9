// qk_norm_rope.cu's formula for the models' forms: heads of 128, all normed, and rotated in neighbouring pairs.
//
// A lane meets the same 8 channels in each of its heads, of q and of k, so it reads their cos and sin once.
#include "gpu/rows.cuh"

namespace ditfuse::gpu {
namespace {

constexpr int kHead = 128, kLanesPerHead = kHead / kWide, kPairs = kWide / 2;

struct Params {
  Rows<Vector<BFloat16>> x[2], out[2];  // q and k
  const Vector<BFloat16>* weight[2];
  Rows<Stored<float, kPairs>> cos, sin;
  float eps;
  unsigned run_length;
};

DITFUSE_DEVICE float squares_of(const Floats<kWide>& y, float sum = 0) {
#pragma unroll
  for (float value : y.at) sum += value * value;
  return sum;
}

template <bool kAcross, class Here>
__global__ void __launch_bounds__(Here::kThreads) rope_form_kernel(const Params params) {
  constexpr int kHeld = Here::kHeld;
  const Here place(params.run_length);
  if (!place.exists) return;
  Vector<BFloat16> x[2][kHeld];
#pragma unroll
  for (int i = 0; i < 2 * kHeld; ++i) x[i / kHeld][i % kHeld] = params.x[i / kHeld].at(place)[i % kHeld * kLanes];
  const unsigned in_head = threadIdx.x % kLanesPerHead;
  const Floats<kPairs> cos = widened(*params.cos.at(place.batch, place.token, in_head));
  const Floats<kPairs> sin = widened(*params.sin.at(place.batch, place.token, in_head));

#pragma unroll
  for (int which = 0; which < 2; ++which) {
    Floats<kWide> y[kHeld], weight;
    float factor = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) y[i] = widened(x[which][i]);
    if constexpr (kAcross) {
      float squares = 0;
#pragma unroll
      for (int i = 0; i < kHeld; ++i) squares = squares_of(y[i], squares);
      factor = fast_rsqrt((which ? token_mean<Here, 1>(squares) : token_mean<Here, 0>(squares)) + params.eps);
    } else {
      weight = widened(params.weight[which][in_head]);
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if constexpr (kAcross) {
        weight = widened(params.weight[which][place.vector + i * kLanes]);
      } else {
        factor = fast_rsqrt(group_sum(squares_of(y[i]), kLanesPerHead) * (1.0f / kHead) + params.eps);
      }
#pragma unroll
      for (int j = 0; j < kPairs; ++j) {
        const float a = y[i].at[2 * j] * (factor * weight.at[2 * j]);
        const float b = y[i].at[2 * j + 1] * (factor * weight.at[2 * j + 1]);
        y[i].at[2 * j] = a * cos.at[j] - b * sin.at[j];
        y[i].at[2 * j + 1] = a * sin.at[j] + b * cos.at[j];
      }
    }
    // Only now: a store might alias the weights, and would hold each of their loads back for a round trip.
#pragma unroll
    for (int i = 0; i < kHeld; ++i) params.out[which].at(place)[i * kLanes] = rounded<BFloat16>(y[i]);
  }
}

}  // namespace

int specialised(const RopeArgs& args, void* stream) {
  const int64_t heads = args.q.size[2];
  bool fits = args.k.data && args.q_weight.data && args.k_weight.data && args.cos.data && args.interleaved &&
              args.q.size[3] == kHead && args.cos.size[2] == kHead / 2 && args.k.size[2] == heads &&
              args.q_weight.size[0] == args.k_weight.size[0] &&
              all_are(DType::bf16, {&args.q, &args.q_weight, &args.k_weight});
  for (const View* view : {&args.q, &args.k, &args.q_out, &args.k_out}) fits &= view->stride[2] == 2 * kHead;
  using Row = Vector<BFloat16>;
  using Angles = Stored<float, kPairs>;
  Addressing of;
  const Params params = {{of.rows<Row>(args.q), of.rows<Row>(args.k)},
                         {of.rows<Row>(args.q_out), of.rows<Row>(args.k_out)},
                         {of.row<Row>(args.q_weight), of.row<Row>(args.k_weight)},
                         of.rows<Angles>(args.cos),
                         of.rows<Angles>(args.sin),
                         args.eps};
  if (!fits || !of.fits) return kDoesNotFit;
  const auto launch = [&](auto widths, auto kernel_for) {
    return launch_rows<6>(widths, args.q, heads * kHead, 1, params, stream, kernel_for);
  };
  if (args.q_weight.size[0] > kHead) {
    return launch(Widths<1536, 3072, 5120>{},
                  [](auto name) { return rope_form_kernel<true, PlaceOf<decltype(name)>>; });
  }
  return launch(Widths<3072, 3840, 4096, 6144>{},
                [](auto name) { return rope_form_kernel<false, PlaceOf<decltype(name)>>; });
}

}  // namespace ditfuse::gpu
