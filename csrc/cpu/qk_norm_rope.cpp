// RMSNorm and rotary embedding of q and k. A token's angles are prepared once and serve all heads of both.
#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace ditfuse::DITFUSE_ISA {
namespace {

// One token's rotation of the first `width` channels. Interleaved tables hold (c, c) and (-s, s) for each pair.
struct Rotation {
  const float *cos, *sin;
  int64_t width;
  bool interleaved;
};

Rotation rotation_at(const RopeArgs& args, int64_t batch, int64_t token, float* __restrict paired_cos,
                     float* __restrict paired_sin) {
  if (!args.cos.data) return {nullptr, nullptr, 0, true};
  const float *cos = row_of<float>(args.cos, batch, token), *sin = row_of<float>(args.sin, batch, token);
  const int64_t pairs = args.cos.size[2];
  if (!args.interleaved) return {cos, sin, 2 * pairs, false};
  for (int64_t i = 0; i < pairs; ++i) {
    paired_cos[2 * i] = paired_cos[2 * i + 1] = cos[i];
    paired_sin[2 * i] = -sin[i];
    paired_sin[2 * i + 1] = sin[i];
  }
  return {paired_cos, paired_sin, 2 * pairs, true};
}

template <class T>
Vec squares_of(const T* x, int64_t width) {
  return fold_columns(width, splat(0), [=](auto columns, Vec total) {
    const Vec v = columns.read(x);
    return fma(v, v, total);
  });
}

// Each step reads all that it overwrites, so out may be x.
template <class T>
void scale_and_rotate(const T* x, const float* weight, float factor, Rotation rotation, int64_t width, T* out,
                      const T* next_x, const T* next_out) {
  const auto scaled = [=](auto columns, int64_t from) {
    columns.prefetch(next_x + from), columns.prefetch(next_out + from);
    return columns.read(x + from) * splat(factor) * columns.read(weight + from);
  };
  if (rotation.interleaved) {
    for_columns(rotation.width, [=](auto columns) {
      const Vec v = scaled(columns, 0);
      columns.write(out, fma(v, columns.read(rotation.cos), swap_pairs(v) * columns.read(rotation.sin)));
    });
  } else {
    const int64_t half = rotation.width / 2;
    for_columns(half, [=](auto columns) {
      const Vec a = scaled(columns, 0), b = scaled(columns, half);
      const Vec cos = columns.read(rotation.cos), sin = columns.read(rotation.sin);
      columns.write(out, a * cos - b * sin);
      columns.write(out + half, fma(a, sin, b * cos));
    });
  }
  for_columns(width - rotation.width,
              [=](auto columns) { columns.write(out + rotation.width, scaled(columns, rotation.width)); });
}

// q or k, with its weight widened to fp32.
class Side {
 public:
  Side(const View& x, const View& weight, const View& out, float eps, float* scratch)
      : x_(x), out_(out), weight_(scratch), eps_(eps), normed_(weight.data), across_(weight.size[0] > x.size[3]) {
    widen_row(weight.data, weight.dtype, across_ ? weight.size[0] : x.size[3], 1, scratch);
  }

  template <class T>
  void process(int64_t batch, int64_t token, Rotation rotation) const {
    if (!x_.data || token >= x_.size[1]) return;
    const int64_t heads = x_.size[2], width = x_.size[3];
    // Norms for a run of heads come first, so that their square roots overlap instead of stalling each head.
    constexpr int64_t kRun = 16;
    float factors[kRun], shared_factor = 1;
    if (across_) {
      Vec squares = splat(0);
      for (int64_t head = 0; head < heads; ++head)
        squares = squares + squares_of(row_of<T>(x_, batch, token, head), width);
      shared_factor = inverse_rms(squares, heads * width);
    }
    for (int64_t first = 0; first < heads; first += kRun) {
      const int64_t count = heads - first < kRun ? heads - first : kRun;
      for (int64_t i = 0; i < count; ++i) {
        const T* x = row_of<T>(x_, batch, token, first + i);
        factors[i] = normed_ && !across_ ? inverse_rms(squares_of(x, width), width) : shared_factor;
      }
      for (int64_t head = first; head < first + count; ++head) {
        const T* x = row_of<T>(x_, batch, token, head);
        T* out = row_of<T>(out_, batch, token, head);
        scale_and_rotate(x, weight_ + (across_ ? head * width : 0), factors[head - first], rotation, width, out,
                         following(x, x_), following(out, out_));
      }
    }
  }

 private:
  float inverse_rms(Vec squares, int64_t count) const { return 1 / sqrtf(sum(squares) / count + eps_); }

  const View &x_, &out_;
  const float* weight_;
  const float eps_;
  const bool normed_, across_;
};

}  // namespace

void qk_norm_rope(const RopeArgs& args, Share share) {
  const auto scratch = [&](int row) { return share.scratch + row * share.scratch_pitch; };
  const Side q(args.q, args.q_weight, args.q_out, args.eps, scratch(0));
  const Side k(args.k, args.k_weight, args.k_out, args.eps, scratch(1));
  const int64_t tokens = args.q.size[1] > args.k.size[1] ? args.q.size[1] : args.k.size[1];
  with_type(args.q.dtype, [&](auto type) {
    for (int64_t i = share.begin; i < share.end; ++i) {
      const int64_t batch = i / tokens, token = i % tokens;
      const Rotation rotation = rotation_at(args, batch, token, scratch(2), scratch(3));
      q.process<decltype(type)>(batch, token, rotation);
      k.process<decltype(type)>(batch, token, rotation);
    }
  });
}

}  // namespace ditfuse::DITFUSE_ISA
