// Norm and rotary embedding of q and k. A token's angles are prepared once and serve all heads of both, unless each
// head has its own.
#include "cpu/kernels.h"
#include "cpu/moments.h"

namespace ditfuse::DITFUSE_ISA {
namespace {

// A rotation of the first `width` channels. Interleaved tables hold (c, c) and (-s, s) for each pair.
struct Rotation {
  const float *cos, *sin;
  int64_t width;
  bool interleaved;
  int64_t second_half;  // where its angles start in the tables
};

class Angles {
 public:
  const bool by_head;

  Angles(const RopeArgs& args, float* cos_scratch, float* sin_scratch)
      : by_head(args.cos.stride[2] || args.sin.stride[2]), args_(args), cos_(cos_scratch), sin_(sin_scratch) {}

  // Valid until the next call.
  Rotation at(int64_t batch, int64_t token, int64_t head) const {
    const int64_t pairs = pairs_rotated(args_, token);
    if (!pairs) return {nullptr, nullptr, 0, true, 0};
    const float* cos = row_of<float>(args_.cos, batch, token - args_.start, head);
    const float* sin = row_of<float>(args_.sin, batch, token - args_.start, head);
    if (!args_.interleaved) return {cos, sin, 2 * pairs, false, args_.per_channel ? pairs : 0};
    if (args_.per_channel) {
      negate_firsts(cos, sin, 2 * pairs);
    } else {
      spread(cos, sin, pairs, cos_, sin_);
    }
    return {args_.per_channel ? cos : cos_, sin_, 2 * pairs, true, 0};
  }

 private:
  static void spread(const float* cos, const float* sin, int64_t pairs, float* __restrict paired_cos,
                     float* __restrict paired_sin) {
    for (int64_t i = 0; i < pairs; ++i) {
      paired_cos[2 * i] = paired_cos[2 * i + 1] = cos[i];
      paired_sin[2 * i] = -sin[i];
      paired_sin[2 * i + 1] = sin[i];
    }
  }

  void negate_firsts(const float* cos, const float* sin, int64_t width) const {
    static constexpr float kSigns[] = {-1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1};
    const float *next_cos = following(cos, args_.cos), *next_sin = following(sin, args_.sin);
    for_columns(width, [=, to = sin_](auto columns) {
      columns.prefetch(next_cos), columns.prefetch(next_sin);
      columns.write(to, columns.read(sin) * load(kSigns));
    });
  }

  const RopeArgs& args_;
  float *const cos_, *const sin_;
};

template <class T>
Vec squares_of(const T* x, int64_t width) {
  return fold_columns(width, splat(0), [=](auto columns, Vec total) {
    const Vec v = columns.read(x);
    return fma(v, v, total);
  });
}

// normed(columns, from) reads those columns, counted from that channel. Each step reads all that it overwrites, so out
// may be the input.
template <class Normed, class T>
void rotate(Normed normed, Rotation rotation, int64_t width, T* out) {
  if (rotation.interleaved) {
    for_columns(rotation.width, [=](auto columns) {
      const Vec v = normed(columns, 0);
      columns.write(out, fma(v, columns.read(rotation.cos), swap_pairs(v) * columns.read(rotation.sin)));
    });
  } else {
    const int64_t half = rotation.width / 2;
    const float *second_cos = rotation.cos + rotation.second_half, *second_sin = rotation.sin + rotation.second_half;
    for_columns(half, [=](auto columns) {
      const Vec a = normed(columns, 0), b = normed(columns, half);
      const Vec first = a * columns.read(rotation.cos) - b * columns.read(rotation.sin);
      const Vec second = fma(a, columns.read(second_sin), b * columns.read(second_cos));
      columns.write(out, first);
      columns.write(out + half, second);
    });
  }
  for_columns(width - rotation.width,
              [=](auto columns) { columns.write(out + rotation.width, normed(columns, rotation.width)); });
}

// A weight or a bias in fp32.
class Affine {
 public:
  Affine(const View& view, int64_t width, float absent, float* scratch)
      : rows_(scratch), step_(view.size[0] > 1 ? width : 0) {
    for (int64_t head = 0; head < view.size[0]; ++head) {
      widen_row(row_of(view, head, 0), view.dtype, width, absent, scratch + head * width);
    }
  }
  const float* of(int64_t head) const { return rows_ + head * step_; }

 private:
  const float* rows_;
  const int64_t step_;
};

// q or k.
struct Side {
  const View &x, &out;
  const Affine weight, bias;
  const Norm norm;
  const bool across, has_bias;
  const float eps;

  template <class T>
  void process(int64_t batch, int64_t token, const Angles& angles, Rotation shared_rotation) const {
    if (!x.data || token >= x.size[1]) return;
    const int64_t heads = x.size[2], width = x.size[3];
    // Norms for a run of heads come first, so that their square roots overlap instead of stalling each head.
    constexpr int64_t kRun = 16;
    Scaling scalings[kRun];
    const Scaling shared = across ? scaling_of<T>(batch, token, 0, heads) : Scaling{0, 1};
    for (int64_t first = 0; first < heads; first += kRun) {
      const int64_t end = heads - first < kRun ? heads : first + kRun;
      for (int64_t head = first; head < end; ++head) {
        Scaling& scaling = scalings[head - first];
        if (norm == Norm::rms && !across) {  // The usual case, where a call for each head would cost a tenth.
          scaling = rms_scaling(squares_of(row_of<T>(x, batch, token, head), width), width);
        } else {
          scaling = norm == Norm::none || across ? shared : scaling_of<T>(batch, token, head, head + 1);
        }
      }
      for (int64_t head = first; head < end; ++head) {
        const Rotation rotation = angles.by_head ? angles.at(batch, token, head) : shared_rotation;
        write<T>(batch, token, head, scalings[head - first], rotation);
      }
    }
  }

 private:
  struct Scaling {
    float mean, factor;
  };

  Scaling rms_scaling(Vec squares, int64_t count) const { return {0, 1 / sqrtf(sum(squares) / count + eps)}; }

  // For one norm over these heads.
  template <class T>
  Scaling scaling_of(int64_t batch, int64_t token, int64_t first, int64_t end) const {
    const int64_t width = x.size[3], count = (end - first) * width;
    const auto total = [&](auto of_head) {
      auto result = of_head(row_of<T>(x, batch, token, first));
      for (int64_t head = first + 1; head < end; ++head) result = result + of_head(row_of<T>(x, batch, token, head));
      return result;
    };
    if (norm == Norm::rms) return rms_scaling(total([=](const T* row) { return squares_of(row, width); }), count);
    const auto about = [&](float centre) {
      return total([=](const T* row) { return sums_about(centre, row, width); });
    };
    const Moments moments = central_moments(about(0), count, about);
    return {moments.mean, 1 / sqrtf(moments.variance + eps)};
  }

  template <class T>
  void write(int64_t batch, int64_t token, int64_t head, Scaling scaling, Rotation rotation) const {
    const T *in = row_of<T>(x, batch, token, head), *next_in = following(in, x);
    T* to = row_of<T>(out, batch, token, head);
    const T* next_to = following(to, out);
    const float *weights = weight.of(head), *biases = bias.of(head);
    const Vec mean = splat(scaling.mean), factor = splat(scaling.factor);
    const auto read = [=](auto columns, int64_t from) {
      columns.prefetch(next_in + from), columns.prefetch(next_to + from);
      return columns.read(in + from);
    };
    const auto scaled = [=](auto columns, int64_t from) {
      return read(columns, from) * factor * columns.read(weights + from);
    };
    const auto shifted_too = [=](auto columns, int64_t from) {
      return fma((read(columns, from) - mean) * factor, columns.read(weights + from), columns.read(biases + from));
    };
    if (norm == Norm::layer || has_bias) return rotate(shifted_too, rotation, x.size[3], to);
    rotate(scaled, rotation, x.size[3], to);
  }
};

}  // namespace

void qk_norm_rope(const RopeArgs& args, Share share) {
  const auto scratch = [&](int row) { return share.scratch + row * share.scratch_pitch; };
  const auto affine = [&](const View& view, float absent, int row) {
    return Affine(view, args.q.size[3], absent, scratch(row));
  };
  const Side q = {args.q,      args.q_out,    affine(args.q_weight, 1, 0), affine(args.q_bias, 0, 1),
                  args.q_norm, args.q_across, args.q_bias.data != nullptr, args.eps};
  const Side k = {args.k,      args.k_out,    affine(args.k_weight, 1, 2), affine(args.k_bias, 0, 3),
                  args.k_norm, args.k_across, args.k_bias.data != nullptr, args.eps};
  const Angles angles(args, scratch(4), scratch(5));
  const int64_t tokens = args.q.size[1] > args.k.size[1] ? args.q.size[1] : args.k.size[1];
  with_type(args.q.dtype, [&](auto type) {
    for (int64_t i = share.begin; i < share.end; ++i) {
      const int64_t batch = i / tokens, token = i % tokens;
      const Rotation rotation = angles.at(batch, token, 0);
      q.process<decltype(type)>(batch, token, angles, rotation);
      k.process<decltype(type)>(batch, token, angles, rotation);
    }
  });
}

}  // namespace ditfuse::DITFUSE_ISA
