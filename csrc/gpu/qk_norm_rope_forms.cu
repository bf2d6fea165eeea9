// qk_norm_rope.cu's formula for the models' forms: heads of 128, all with RMSNorm, and rotated in neighbouring pairs.
//
// A lane meets the same 8 channels in each of its heads, of q and of k, so it reads their cos and sin once.
#include "gpu/rows.cuh"

namespace ditfuse::gpu {
namespace {

constexpr int kHead = 128, kLanesPerHead = kHead / kWide, kPairs = kWide / 2;

template <bool kPerChannel>
struct Params {
  using Angles = Stored<float, kPerChannel ? kWide : kPairs>;
  Rows<Vector<BFloat16>> x[2], out[2];  // q and k
  const Vector<BFloat16>* weight[2];
  Rows<Angles> cos, sin;
  float eps;
  unsigned run_length;
};

DITFUSE_DEVICE float squares_of(const Floats<kWide>& y, float sum = 0) {
#pragma unroll
  for (float value : y.at) sum += value * value;
  return sum;
}

template <bool kAcross, bool kPerChannel, class Here>
__global__ void __launch_bounds__(Here::kThreads) rope_form_kernel(const Params<kPerChannel> params) {
  constexpr int kHeld = Here::kHeld;
  const Here place(params.run_length);
  if (!place.exists) return;
  Vector<BFloat16> x[2][kHeld];
#pragma unroll
  for (int i = 0; i < 2 * kHeld; ++i) x[i / kHeld][i % kHeld] = params.x[i / kHeld].at(place)[i % kHeld * kLanes];
  const unsigned in_head = threadIdx.x % kLanesPerHead;
  const auto cos = widened(*params.cos.at(place.batch, place.token, in_head));
  const auto sin = widened(*params.sin.at(place.batch, place.token, in_head));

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
      for (int j = 0; j < kWide; j += 2) {
        const int of_a = kPerChannel ? j : j / 2, of_b = kPerChannel ? j + 1 : j / 2;
        const float a = y[i].at[j] * (factor * weight.at[j]);
        const float b = y[i].at[j + 1] * (factor * weight.at[j + 1]);
        y[i].at[j] = a * cos.at[of_a] - b * sin.at[of_a];
        y[i].at[j + 1] = a * sin.at[of_b] + b * cos.at[of_b];
      }
    }
    // Only now: a store might alias the weights, and would hold each of their loads back for a round trip.
#pragma unroll
    for (int i = 0; i < kHeld; ++i) params.out[which].at(place)[i * kLanes] = rounded<BFloat16>(y[i]);
  }
}

template <bool kPerChannel>
int launch_form(const RopeArgs& args, void* stream) {
  using Row = Vector<BFloat16>;
  using Angles = typename Params<kPerChannel>::Angles;
  Addressing of;
  const Params<kPerChannel> params = {{of.rows<Row>(args.q), of.rows<Row>(args.k)},
                                      {of.rows<Row>(args.q_out), of.rows<Row>(args.k_out)},
                                      {of.row<Row>(args.q_weight), of.row<Row>(args.k_weight)},
                                      of.rows<Angles>(args.cos),
                                      of.rows<Angles>(args.sin),
                                      args.eps};
  if (!of.fits) return kDoesNotFit;
  const auto launch = [&](auto widths, auto kernel_for) {
    return launch_rows<6>(widths, args.q, args.q.size[2] * kHead, 1, params, stream, kernel_for);
  };
  if (args.q_across) {
    return launch(Widths<1536, 3072, 5120>{},
                  [](auto name) { return rope_form_kernel<true, kPerChannel, PlaceOf<decltype(name)>>; });
  }
  return launch(Widths<3072, 3840, 4096, 6144>{},
                [](auto name) { return rope_form_kernel<false, kPerChannel, PlaceOf<decltype(name)>>; });
}

}  // namespace

int specialised(const RopeArgs& args, void* stream) {
  constexpr int64_t kHeadBytes = 2 * kHead;
  bool fits = args.k.data && args.k.size[2] == args.q.size[2] && args.q.size[3] == kHead;
  for (const View* view : {&args.q, &args.k, &args.q_out, &args.k_out}) fits &= view->stride[2] == kHeadBytes;
  fits &= all_are(DType::bf16, {&args.q, &args.q_weight, &args.k_weight});
  fits &= args.q_norm == Norm::rms && args.k_norm == Norm::rms && args.q_across == args.k_across;
  fits &= !args.q_bias.data && !args.k_bias.data;
  for (const View* weight : {&args.q_weight, &args.k_weight}) {
    fits &= weight->data && weight->stride[0] == (args.q_across ? kHeadBytes : 0);
  }
  fits &= args.interleaved && pairs_rotated(args, 0) == kHead / 2 && args.cos.size[1] == args.q.size[1];
  fits &= !args.cos.stride[2] && !args.sin.stride[2];
  if (!fits) return kDoesNotFit;
  return args.per_channel ? launch_form<true>(args, stream) : launch_form<false>(args, stream);
}

}  // namespace ditfuse::gpu
