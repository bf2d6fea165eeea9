// Norm and rotary embedding of q and k in one launch. One block a token of either.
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

template <int kNumber>
using Slot = std::integral_constant<int, kNumber>;

// A row for each head, or with a step of 0 one for all. Null if there is none.
struct HeadRows {
  char* first;
  int64_t step;
  DType dtype;

  template <class T = char>
  __device__ T* of(int head) const {
    return reinterpret_cast<T*>(first + head * step);
  }
};

// This block's token of q or of k.
struct Token {
  HeadRows x, out, weight, bias, cos, sin;
  int heads, width, pairs;
  Norm norm;
  bool across;

  __device__ explicit Token(const RopeArgs& args) {
    const unsigned queries = args.q.size[1], tokens = queries + (args.k.data ? args.k.size[1] : 0);
    const unsigned batch = blockIdx.x / tokens, position = blockIdx.x % tokens;
    const unsigned token = position < queries ? position : position - queries;
    const auto rows = [&](const View& view, int64_t row) {
      return HeadRows{row_of(view, batch, row), view.stride[2], view.dtype};
    };
    const auto take = [&](const View& from, const View& weights, const View& biases, const View& to) {
      x = rows(from, token), out = rows(to, token);
      weight = {weights.data, weights.stride[0], weights.dtype}, bias = {biases.data, biases.stride[0], biases.dtype};
      heads = from.size[2], width = from.size[3];
    };
    if (position < queries) {
      take(args.q, args.q_weight, args.q_bias, args.q_out);
      norm = args.q_norm, across = args.q_across;
    } else {
      take(args.k, args.k_weight, args.k_bias, args.k_out);
      norm = args.k_norm, across = args.k_across;
    }
    pairs = pairs_rotated(args, token);
    const int64_t table_row = pairs ? token - args.start : 0;
    cos = rows(args.cos, table_row), sin = rows(args.sin, table_row);
  }

  // From values that have been centred.
  template <int N>
  __device__ Floats<N> normed(Floats<N> y, float factor, int head, int column) const {
    if (weight.first) {
      const Floats<N> weights = load_any<N>(weight.of(head), weight.dtype, column);
#pragma unroll
      for (int i = 0; i < N; ++i) y.at[i] *= factor * weights.at[i];
    } else if (norm != Norm::none) {
#pragma unroll
      for (float& value : y.at) value *= factor;
    }
    if (bias.first) {
      const Floats<N> biases = load_any<N>(bias.of(head), bias.dtype, column);
#pragma unroll
      for (int i = 0; i < N; ++i) y.at[i] += biases.at[i];
    }
    return y;
  }
};

// From a table's row, the value for each of the 8 channels from `column` on.
template <bool kInterleaved>
DITFUSE_DEVICE Floats<kWide> angles_at(const float* row, int column, int pairs, bool per_channel) {
  if (per_channel || !kInterleaved) {
    return widened(load<kWide>(row + (per_channel || column < pairs ? column : column - pairs)));
  }
  const Floats<kWide / 2> by_pair = widened(load<kWide / 2>(row + column / 2));
  Floats<kWide> angles;
#pragma unroll
  for (int j = 0; j < kWide; ++j) angles.at[j] = by_pair.at[j / 2];
  return angles;
}

// From a lane's sums for the heads that it holds, to the sums over what each of those is normed with.
template <int kSlot>
DITFUSE_DEVICE Floats<kHeld> totals_of(Floats<kHeld> sums, bool across, int lanes) {
  float all = 0;
#pragma unroll
  for (float sum : sums.at) all += sum;
  if (across) all = block_sum<kSlot>(all);
#pragma unroll
  for (float& sum : sums.at) sum = across ? all : group_sum(sum, lanes);
  return sums;
}

// A group of lanes spans a head, 8 channels a lane. A lane keeps to its channels, so it loads its angles once, unless
// each head has its own.
template <class T, bool kInterleaved>
__global__ void __launch_bounds__(kMaxThreads, 1) qk_norm_rope_kernel(const Params params) {
  const Token token(params.args);
  const int lanes = params.lanes_per_head, groups = blockDim.x / lanes, group = threadIdx.x / lanes;
  const int column = threadIdx.x % lanes * kWide;
  const auto holds = [&](int i) { return column < token.width && group + i * groups < token.heads; };

  Stored<T, kWide> held[kHeld] = {};
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (holds(i)) held[i] = load<kWide>(token.x.of<T>(group + i * groups) + column);
  }
  const bool turning = column < 2 * token.pairs, first_half = column < token.pairs;
  const bool angles_by_head = token.cos.step || token.sin.step;
  Floats<kWide> cos = {}, sin = {};
  const auto load_angles = [&](int head) {
    cos = angles_at<kInterleaved>(token.cos.of<float>(head), column, token.pairs, params.args.per_channel);
    sin = angles_at<kInterleaved>(token.sin.of<float>(head), column, token.pairs, params.args.per_channel);
  };
  if (turning && !angles_by_head) load_angles(0);

  Floats<kHeld> means = {}, squares = {};
  const auto centred = [&](int i) {
    Floats<kWide> y = widened(held[i]);
    if (token.norm == Norm::layer && holds(i)) {
#pragma unroll
      for (float& value : y.at) value -= means.at[i];
    }
    return y;
  };
  const auto own_sums = [&](auto term) {
    Floats<kHeld> sums = {};
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const Floats<kWide> y = centred(i);
#pragma unroll
      for (float value : y.at) sums.at[i] += term(value);
    }
    return sums;
  };
  const float count = token.across ? token.heads * token.width : token.width;
  if (token.norm == Norm::layer) {
    const auto plain = [](float value) { return value; };
    const auto move_means = [&](const Floats<kHeld>& totals) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) means.at[i] += totals.at[i] / count;
    };
    move_means(totals_of<0>(own_sums(plain), token.across, lanes));
    // Again, to take out the rounding error of the first sum, which is all the spread that a constant head has.
    move_means(totals_of<1>(own_sums(plain), token.across, lanes));
  }
  if (token.norm != Norm::none) {
    squares = totals_of<2>(own_sums([](float value) { return value * value; }), token.across, lanes);
  }
  const float per_element = 1 / count;

#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int head = group + i * groups;
    Floats<kWide> y = centred(i);
    if (turning && angles_by_head && holds(i)) load_angles(head);
    if (holds(i)) y = token.normed(y, rsqrtf(squares.at[i] * per_element + params.args.eps), head, column);
    if constexpr (kInterleaved) {
#pragma unroll
      for (int j = 0; j < kWide; j += 2) {
        const float a = y.at[j], b = y.at[j + 1];
        if (turning) y.at[j] = a * cos.at[j] - b * sin.at[j], y.at[j + 1] = a * sin.at[j + 1] + b * cos.at[j + 1];
      }
    } else {
      const int partner = threadIdx.x % kWaveSize + (!turning ? 0 : (first_half ? 1 : -1) * (token.pairs / kWide));
#pragma unroll
      for (int j = 0; j < kWide; ++j) {
        const float other = shuffle(y.at[j], partner);
        if (turning) y.at[j] = y.at[j] * cos.at[j] + (first_half ? -other : other) * sin.at[j];
      }
    }
    if (holds(i)) store(token.out.of<T>(head) + column, rounded<T>(y));
  }
}

// Any size and alignment: a wave a head, and a lane both channels of a pair, so that out may be x.
template <class T>
__global__ void __launch_bounds__(kMaxThreads, 1) qk_norm_rope_scalar_kernel(const Params params) {
  const Token token(params.args);
  const int lane = threadIdx.x % kWaveSize, wave = threadIdx.x / kWaveSize, waves = blockDim.x / kWaveSize;
  float mean = 0, variance = 0;
  const auto centred = [&](int head, int column) { return to_float(token.x.of<T>(head)[column]) - mean; };
  const auto lane_sum = [&](int head, auto term) {
    float sum = 0;
    for (int column = lane; column < token.width; column += kWaveSize) sum += term(centred(head, column));
    return sum;
  };
  // average(slot, term) is over all that is normed together. The mean is taken twice, as in the kernel above.
  const auto take_moments = [&](auto average) {
    const auto plain = [](float value) { return value; };
    mean = 0;
    if (token.norm == Norm::layer) {
      mean += average(Slot<0>{}, plain);
      mean += average(Slot<1>{}, plain);
    }
    variance = average(Slot<2>{}, [](float value) { return value * value; });
  };

  if (token.across) {
    take_moments([&](auto slot, auto term) {
      float sum = 0;
      for (int head = wave; head < token.heads; head += waves) sum += lane_sum(head, term);
      return block_sum<decltype(slot)::value>(sum) / token.heads / token.width;
    });
  }
  for (int head = wave; head < token.heads; head += waves) {
    if (token.norm != Norm::none && !token.across) {
      take_moments([&](auto, auto term) { return group_sum(lane_sum(head, term), kWaveSize) / token.width; });
    }
    const float factor = rsqrtf(variance + params.args.eps);
    const auto read = [&](int column) {
      return token.normed<1>({{centred(head, column)}}, factor, head, column).at[0];
    };
    const auto write = [&](int column, float y) { store(token.out.of<T>(head) + column, rounded<T>(Floats<1>{{y}})); };
    const float *cos = token.cos.of<float>(head), *sin = token.sin.of<float>(head);
    for (int pair = lane; pair < token.pairs; pair += kWaveSize) {
      const int first = params.args.interleaved ? 2 * pair : pair;
      const int second = first + (params.args.interleaved ? 1 : token.pairs);
      const int i = params.args.per_channel ? first : pair, j = params.args.per_channel ? second : pair;
      const float a = read(first), b = read(second);
      const float new_a = a * cos[i] - b * sin[i], new_b = a * sin[j] + b * cos[j];
      write(first, new_a), write(second, new_b);
    }
    for (int column = 2 * token.pairs + lane; column < token.width; column += kWaveSize) write(column, read(column));
  }
}

bool takes_wide_path(const RopeArgs& args) {
  const int64_t width = args.q.size[3], pairs = pairs_rotated(args, args.start);
  bool fits = width % kWide == 0 && width <= kMaxGroup * kWide && pairs % (args.interleaved ? kWide / 2 : kWide) == 0;
  for (const View* view : {&args.q, &args.k, &args.q_out, &args.k_out, &args.cos, &args.sin}) {
    fits &= rows_aligned(*view, 4);
  }
  for (const View* view : {&args.q_weight, &args.k_weight, &args.q_bias, &args.k_bias}) fits &= rows_aligned(*view, 2);
  return fits;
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
