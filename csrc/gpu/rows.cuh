// What the specialised row kernels share. Their rows are bf16 and fit their threads exactly, so nothing is guarded.
//
// A token has one or more groups of 32 lanes, on either vendor's GPUs. A group takes a stretch of the row, of which
// each lane holds kHeld vectors, so their offsets are constants. The grid is (tokens of a run, runs, batch), where a
// run is the tokens that share a row of the tables. No index is ever divided.
#pragma once

#include <initializer_list>
#include <type_traits>

#include "common/quantize.cuh"

namespace ditfuse::gpu {

constexpr int kLanes = 32;
// From a launcher whose kernels do not fit the call. The runtime's own codes are not negative.
constexpr int kDoesNotFit = -1;

constexpr int largest_divisor(int number, int at_most) {
  return number % at_most ? largest_divisor(number, at_most - 1) : at_most;
}

// How threads share rows of this width, and this thread's place.
template <int kRowWidth, int kMostHeld>
struct Place {
  static_assert(kRowWidth % (kLanes * kWide) == 0);
  static constexpr int kWidth = kRowWidth, kHeld = largest_divisor(kWidth / (kLanes * kWide), kMostHeld);
  static constexpr int kGroups = kWidth / (kHeld * kLanes * kWide);
  // Only tokens of one group share a block: they need no barrier, so the spare ones can leave.
  static constexpr int kTokens = kGroups == 1 ? 4 : 1, kThreads = kLanes * kGroups * kTokens;

  unsigned batch, run, token, vector;
  bool exists;

  __device__ explicit Place(unsigned run_length) {
    const unsigned in_run = kTokens == 1 ? blockIdx.x : blockIdx.x * kTokens + threadIdx.y;
    batch = blockIdx.z, run = blockIdx.y, token = run * run_length + in_run;
    vector = kGroups == 1 ? threadIdx.x : threadIdx.y * (kHeld * kLanes) + threadIdx.x;
    exists = kTokens == 1 || in_run < run_length;
  }
};

// A tensor as rows of Unit, with strides in Units. 32 bits of those reach far enough, and cost one multiplication.
template <class Unit>
struct Rows {
  Unit* data;
  uint32_t batch_step, row_step;

  __device__ Unit* at(unsigned batch, unsigned row, unsigned unit) const {
    return data + (batch * batch_step + row * row_step + unit);
  }
  template <class Here>
  __device__ Unit* at(const Here& place) const {
    return at(place.batch, place.token, place.vector);
  }
};

template <class T>
using Vector = Stored<T, kWide>;
using ByteVector = uint2;

// Turns Views into Rows, and remembers whether any could not be.
struct Addressing {
  bool fits = true;

  template <class Unit>
  Rows<Unit> rows(const View& view) {
    const int64_t unit = sizeof(Unit), last = (view.size[0] - 1) * view.stride[0] + (view.size[1] - 1) * view.stride[1];
    fits &= reinterpret_cast<uintptr_t>(view.data) % alignof(Unit) == 0;
    fits &= view.stride[0] % unit == 0 && view.stride[1] % unit == 0 && last / unit < int64_t{1} << 31;
    return {reinterpret_cast<Unit*>(view.data), uint32_t(view.stride[0] / unit), uint32_t(view.stride[1] / unit)};
  }

  template <class Unit>
  const Unit* row(const View& view) {
    fits &= reinterpret_cast<uintptr_t>(view.data) % alignof(Unit) == 0;
    return reinterpret_cast<const Unit*>(view.data);
  }
};

// From each group's result to the token's. Each use has its own Slot, which saves a barrier between uses.
template <int kGroups, int Slot, class Value, class Combine>
DITFUSE_DEVICE Value over_groups(Value value, Combine combine) {
  if constexpr (kGroups > 1) {
    alignas(16) __shared__ Value partial[kGroups];
    if (threadIdx.x == 0) partial[threadIdx.y] = value;
    __syncthreads();
    value = partial[0];
#pragma unroll
    for (int group = 1; group < kGroups; ++group) value = combine(value, partial[group]);
  }
  return value;
}

template <class Here, int Slot>
DITFUSE_DEVICE float token_sum(float value) {
  const auto add = [](float a, float b) { return a + b; };
  return over_groups<Here::kGroups, Slot>(group_sum(value, kLanes), add);
}

template <class Here, int Slot>
DITFUSE_DEVICE float token_mean(float value) {
  return token_sum<Here, Slot>(value) * (1.0f / Here::kWidth);
}

// For a mean that is subtracted, and must leave nothing of a constant row. Sums of bf16 values that lie close together
// are exact, so only the reciprocal's error has to be taken out. It is held in two floats, which spares a division.
template <class Here, int Slot>
DITFUSE_DEVICE float exact_token_mean(float value) {
  constexpr float kHigh = 1.0 / Here::kWidth, kLow = 1.0 / Here::kWidth - kHigh;
  const float sum = token_sum<Here, Slot>(value);
  return kLow == 0 ? sum * kHigh : fmaf(sum, kHigh, sum * kLow);
}

template <int kHeld, class Body>
DITFUSE_DEVICE void for_held(Floats<kWide> (&held)[kHeld], Body body) {
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
#pragma unroll
    for (int j = 0; j < kWide; ++j) body(held[i].at[j]);
  }
}

// `first` stands for the first value, which saves combining that with a zero.
template <int kHeld, class Combine>
DITFUSE_DEVICE float fold_held(const Floats<kWide> (&held)[kHeld], float first, Combine combine) {
#pragma unroll
  for (int i = 1; i < kHeld * kWide; ++i) first = combine(first, held[i / kWide].at[i % kWide]);
  return first;
}

// Where a kernel's result goes: bf16 rows, or 8-bit rows and their scales. int8 is rotated in groups of 256.
template <DType kType>
struct Output {
  Rows<std::conditional_t<kType == DType::bf16, Vector<BFloat16>, ByteVector>> values;
  Rows<float> scales;

  Output(Addressing& addressing, const View& out, const View& out_scales)
      : values(addressing.rows<std::remove_pointer_t<decltype(values.data)>>(out)),
        scales(addressing.rows<float>(out_scales)) {}

  template <class Here, int kHeld>
  __device__ void write(const Here& place, Floats<kWide> (&held)[kHeld]) const {
    auto* to = values.at(place);
    if constexpr (kType != DType::bf16) {
      constexpr int kGroup = kType == DType::i8 ? kLanes * kWide : 1;
#pragma unroll
      for (int i = 0; i < kHeld; ++i) rotate(held[i], kGroup);
      const auto larger = [](float a, float b) { return larger_magnitude(a, b); };
      const float largest = fold_held(held, fabsf(held[0].at[0]), larger);
      const uint32_t bits = max_of_32_lanes(bit_cast<uint32_t>(largest));
      const auto combine = [](uint32_t a, uint32_t b) { return a > b ? a : b; };
      const Scaling scaling = scaling_for<kType>(bit_cast<float>(over_groups<Here::kGroups, 2>(bits, combine)), kGroup);
      if (place.vector == 0) *scales.at(place.batch, place.token, 0) = scaling.scale;
#pragma unroll
      for (int i = 0; i < kHeld; ++i) to[i * kLanes] = as_bytes<kType>(held[i], scaling.factor);
    } else {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) to[i * kLanes] = rounded<BFloat16>(held[i]);
    }
  }
};

template <int... kWidths>
struct Widths {};

template <class Named>
using PlaceOf = typename Named::Type;

template <class T>
struct Name {
  using Type = T;
};

// Launches kernel_for(the Name of a Place) if `width` is among these. `runs` divides the tokens.
template <int kMostHeld, int... kWidths, class Params, class KernelFor>
int launch_rows(Widths<kWidths...>, const View& x, int64_t width, int64_t runs, Params params, void* stream,
                KernelFor kernel_for) {
  constexpr int64_t kMaxSide = 65535, kMaxTokens = 1 << 22;  // Of a grid, and on its first axis on AMD.
  if (x.size[0] > kMaxSide || runs > kMaxSide || x.size[1] > kMaxTokens) return kDoesNotFit;
  params.run_length = x.size[1] / runs;
  int result = kDoesNotFit;
  const auto attempt = [&](auto name) {
    using Here = PlaceOf<decltype(name)>;
    if (width != Here::kWidth) return;
    const dim3 grid((params.run_length + Here::kTokens - 1) / Here::kTokens, runs, x.size[0]);
    result = launch(kernel_for(name), grid, dim3(kLanes, Here::kThreads / kLanes), 0, stream, params);
  };
  (attempt(Name<Place<kWidths, kMostHeld>>{}), ...);
  return result;
}

// Whether each of these that is present has this dtype.
static inline bool all_are(DType dtype, std::initializer_list<const View*> views) {
  for (const View* view : views) {
    if (view->data && view->dtype != dtype) return false;
  }
  return true;
}

// Each returns kDoesNotFit for a call that only the general kernel can take.
int specialised(const NormArgs& args, void* stream);
int specialised(const RopeArgs& args, void* stream);
int specialised(const ActivationArgs& args, void* stream);

}  // namespace ditfuse::gpu
