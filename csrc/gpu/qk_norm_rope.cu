// RMSNorm and rotary embedding of q and k in one launch. One block a token of either.
#include "gpu/kernels.h"
#include "gpu/rows.cuh"

namespace ditfuse::gpu {
namespace {

// Heads that a group of lanes holds, and the most lanes in a group: a wave of either width has whole groups.
constexpr int kHeld = 4, kMaxGroup = 32;

struct Params {
  RopeArgs args;
  int lanes_per_head;
};

// This block's token of q or of k.
template <class T>
struct Token {
  const char *x, *weight;
  char* out;
  int64_t x_step, out_step;
  const float *cos, *sin;
  int heads, width, pairs;
  DType weight_dtype;
  bool across;

  __device__ explicit Token(const RopeArgs& args) {
    const unsigned queries = args.q.size[1], tokens = queries + (args.k.data ? args.k.size[1] : 0);
    const unsigned batch = blockIdx.x / tokens, position = blockIdx.x % tokens;
    const unsigned token = position < queries ? position : position - queries;
    const auto take = [&](const View& from, const View& weights, const View& to) {
      x = row_of(from, batch, token), x_step = from.stride[2], heads = from.size[2], width = from.size[3];
      out = row_of(to, batch, token), out_step = to.stride[2];
      weight = weights.data, weight_dtype = weights.dtype, across = weights.size[0] > width;
    };
    position < queries ? take(args.q, args.q_weight, args.q_out) : take(args.k, args.k_weight, args.k_out);
    cos = row_of<float>(args.cos, batch, token), sin = row_of<float>(args.sin, batch, token);
    pairs = args.cos.data ? args.cos.size[2] : 0;
  }

  __device__ const T* head_in(int head) const { return reinterpret_cast<const T*>(x + head * x_step); }
  __device__ T* head_out(int head) const { return reinterpret_cast<T*>(out + head * out_step); }

  template <int N>
  __device__ Floats<N> normed(Floats<N> y, float factor, int head, int column) const {
    if (!weight) return y;
    const Floats<N> weights = load_any<N>(weight, weight_dtype, (across ? int64_t{head} * width : 0) + column);
#pragma unroll
    for (int i = 0; i < N; ++i) y.at[i] *= factor * weights.at[i];
    return y;
  }
};

// A group of lanes spans a head, 8 channels a lane. A lane keeps to its channels, so it loads its angles once.
template <class T, bool kInterleaved>
__global__ void __launch_bounds__(kMaxThreads, 1) qk_norm_rope_kernel(const Params params) {
  const Token<T> token(params.args);
  const int lanes = params.lanes_per_head, groups = blockDim.x / lanes, group = threadIdx.x / lanes;
  const int column = threadIdx.x % lanes * kWide;
  const auto holds = [&](int i) { return column < token.width && group + i * groups < token.heads; };

  Stored<T, kWide> held[kHeld] = {};
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (holds(i)) held[i] = load<kWide>(token.head_in(group + i * groups) + column);
  }
  constexpr int kAngles = kInterleaved ? kWide / 2 : kWide;
  const bool turning = column < 2 * token.pairs, first_half = column < token.pairs;
  Floats<kAngles> cos = {}, sin = {};
  if (turning) {
    const int pair = kInterleaved ? column / 2 : first_half ? column : column - token.pairs;
    cos = widened(load<kAngles>(token.cos + pair)), sin = widened(load<kAngles>(token.sin + pair));
  }

  float squares[kHeld] = {}, all_squares = 0;
  if (token.weight) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const Floats<kWide> y = widened(held[i]);
#pragma unroll
      for (int j = 0; j < kWide; ++j) squares[i] += y.at[j] * y.at[j];
      all_squares += squares[i];
    }
    if (token.across) all_squares = block_sum<0>(all_squares);
  }
  const float per_element = 1 / static_cast<float>(token.across ? token.heads * token.width : token.width);

#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int head = group + i * groups;
    const float sum = token.weight && !token.across ? group_sum(squares[i], lanes) : all_squares;
    Floats<kWide> y = widened(held[i]);
    if (holds(i)) y = token.normed(y, rsqrtf(sum * per_element + params.args.eps), head, column);
    if constexpr (kInterleaved) {
#pragma unroll
      for (int j = 0; j < kAngles; ++j) {
        const float a = y.at[2 * j], b = y.at[2 * j + 1];
        if (turning) y.at[2 * j] = a * cos.at[j] - b * sin.at[j], y.at[2 * j + 1] = a * sin.at[j] + b * cos.at[j];
      }
    } else {
      const int partner = threadIdx.x % kWaveSize + (!turning ? 0 : (first_half ? 1 : -1) * (token.pairs / kWide));
#pragma unroll
      for (int j = 0; j < kWide; ++j) {
        const float other = shuffle(y.at[j], partner);
        if (turning) y.at[j] = y.at[j] * cos.at[j] + (first_half ? -other : other) * sin.at[j];
      }
    }
    if (holds(i)) store(token.head_out(head) + column, rounded<T>(y));
  }
}

// Any size and alignment: a wave a head, and a lane both channels of a pair, so that out may be x.
template <class T>
__global__ void __launch_bounds__(kMaxThreads, 1) qk_norm_rope_scalar_kernel(const Params params) {
  const Token<T> token(params.args);
  const int lane = threadIdx.x % kWaveSize, wave = threadIdx.x / kWaveSize, waves = blockDim.x / kWaveSize;
  const auto lane_squares = [&](int head) {
    float squares = 0;
    for (int column = lane; column < token.width; column += kWaveSize) {
      const float value = to_float(token.head_in(head)[column]);
      squares += value * value;
    }
    return squares;
  };

  float mean_square = 0;
  if (token.across) {
    for (int head = wave; head < token.heads; head += waves) mean_square += lane_squares(head);
    mean_square = block_sum<0>(mean_square) / token.heads / token.width;
  }
  for (int head = wave; head < token.heads; head += waves) {
    if (token.weight && !token.across) mean_square = group_sum(lane_squares(head), kWaveSize) / token.width;
    const float factor = rsqrtf(mean_square + params.args.eps);
    const auto read = [&](int column) {
      return token.normed(widened(load<1>(token.head_in(head) + column)), factor, head, column).at[0];
    };
    const auto write = [&](int column, float y) { store(token.head_out(head) + column, rounded<T>(Floats<1>{{y}})); };
    for (int pair = lane; pair < token.pairs; pair += kWaveSize) {
      const int first = params.args.interleaved ? 2 * pair : pair;
      const int second = first + (params.args.interleaved ? 1 : token.pairs);
      const float a = read(first), b = read(second), cos = token.cos[pair], sin = token.sin[pair];
      write(first, a * cos - b * sin), write(second, a * sin + b * cos);
    }
    for (int column = 2 * token.pairs + lane; column < token.width; column += kWaveSize) write(column, read(column));
  }
}

bool takes_wide_path(const RopeArgs& args) {
  const int64_t width = args.q.size[3], pairs = args.cos.data ? args.cos.size[2] : 0;
  return width % kWide == 0 && width <= kMaxGroup * kWide && pairs % (args.interleaved ? kWide / 2 : kWide) == 0 &&
         rows_aligned(args.q, 4) && rows_aligned(args.k, 4) && rows_aligned(args.q_out, 4) &&
         rows_aligned(args.k_out, 4) && rows_aligned(args.cos, 3) && rows_aligned(args.sin, 3) &&
         rows_aligned(args.q_weight, 1) && rows_aligned(args.k_weight, 1);
}

}  // namespace

int qk_norm_rope(const RopeArgs& args, int variant, void* stream) {
  if (const int result = variant == kGeneral ? kDoesNotFit : specialised(args, stream); result != kDoesNotFit)
    return result;
  const unsigned blocks = args.q.size[0] * (args.q.size[1] + (args.k.data ? args.k.size[1] : 0));
  const int64_t heads = args.q.size[2] > args.k.size[2] ? args.q.size[2] : args.k.size[2];
  Params params = {args, 1};
  while (params.lanes_per_head * int64_t{kWide} < args.q.size[3]) params.lanes_per_head *= 2;
  const int64_t threads = (heads + kHeld - 1) / kHeld * params.lanes_per_head;
  return with_type(args.q.dtype, [&](auto type) {
    using T = decltype(type);
    if (threads > kMaxThreads || !takes_wide_path(args)) {
      return launch(qk_norm_rope_scalar_kernel<T>, blocks, threads_for(32 * heads), 0, stream, params);
    }
    const auto kernel = args.interleaved ? qk_norm_rope_kernel<T, true> : qk_norm_rope_kernel<T, false>;
    return launch(kernel, blocks, threads_for(threads), 0, stream, params);
  });
}

}  // namespace ditfuse::gpu
