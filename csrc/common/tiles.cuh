// Products of 16 x 16 tiles by one wave, on NVIDIA's mma.sync or AMD's MFMA.
//
// A lane holds element e of a tile at (tile_row(e), tile_column(e)), for sums and for left operands alike, so one
// product's result can feed the next without leaving its registers. `at(row, column)` gives a shared address.
#pragma once

#include "common/intrinsics.cuh"

namespace ditfuse::gpu {

#ifdef DITFUSE_MFMA
constexpr int kTileLanes = 64;
#else
constexpr int kTileLanes = 32;
#endif

#ifdef DITFUSE_MATRIX_CORES

constexpr int kTile = 16, kPerLane = kTile * kTile / kTileLanes;

struct Sums {
  float at[kPerLane];
};

struct Operand {
  uint32_t pairs[kPerLane / 2];
};

DITFUSE_DEVICE int lane() { return threadIdx.x % kTileLanes; }

#ifdef DITFUSE_MFMA

// A lane's elements lie in this many rows; four lanes, kRowLaneStep apart, share each row.
constexpr int kRowsPerLane = 1, kRowLaneStep = 16;
DITFUSE_DEVICE constexpr int row_slot(int) { return 0; }
DITFUSE_DEVICE int slot_row(int) { return lane() % 16; }
DITFUSE_DEVICE int lane_column() { return lane() / 16 * 4; }
DITFUSE_DEVICE constexpr int column_offset(int element) { return element; }

template <class At>
DITFUSE_DEVICE Operand load_left(At at) {
  const uint2 bits = *reinterpret_cast<const uint2*>(at(slot_row(0), lane_column()));
  return {{bits.x, bits.y}};
}

// A right operand that is stored transposed, as keys are.
template <class At>
DITFUSE_DEVICE Operand load_right_transposed(At at) {
  return load_left(at);
}

template <class At>
DITFUSE_DEVICE Operand load_right(At at) {
  const auto bits = [&](int e) -> uint32_t {
    return *reinterpret_cast<const uint16_t*>(at(lane_column() + e, slot_row(0)));
  };
  return {{bits(0) | bits(1) << 16, bits(2) | bits(3) << 16}};
}

// MFMA leaves its result transposed relative to its left operand. Swapping the operands undoes that.
template <class T>
DITFUSE_DEVICE void multiply_add(Sums& sums, const Operand& left, const Operand& right) {
  mfma_16x16x16(sums.at, right.pairs, left.pairs, T{});
}

#else

constexpr int kRowsPerLane = 2, kRowLaneStep = 1;
DITFUSE_DEVICE constexpr int row_slot(int element) { return element / 2 % 2; }
DITFUSE_DEVICE int slot_row(int slot) { return lane() / 4 + 8 * slot; }
DITFUSE_DEVICE int lane_column() { return lane() % 4 * 2; }
DITFUSE_DEVICE constexpr int column_offset(int element) { return element % 2 + element / 4 * 8; }

template <class At>
DITFUSE_DEVICE Operand load_left(At at) {
  Operand operand;
  ldmatrix_x4(operand.pairs, at(lane() % 16, lane() / 16 * 8));
  return operand;
}

template <class At>
DITFUSE_DEVICE Operand load_right_transposed(At at) {
  Operand operand;
  ldmatrix_x4(operand.pairs, at(lane() % 8 + lane() / 16 * 8, lane() / 8 % 2 * 8));
  return operand;
}

template <class At>
DITFUSE_DEVICE Operand load_right(At at) {
  Operand operand;
  ldmatrix_x4_trans(operand.pairs, at(lane() % 16, lane() / 16 * 8));
  return operand;
}

template <class T>
DITFUSE_DEVICE void multiply_add(Sums& sums, const Operand& left, const Operand& right) {
  mma_m16n8k16(sums.at, left.pairs, right.pairs[0], right.pairs[1], T{});
  mma_m16n8k16(sums.at + 4, left.pairs, right.pairs[2], right.pairs[3], T{});
}

#endif

DITFUSE_DEVICE int tile_row(int element) { return slot_row(row_slot(element)); }
DITFUSE_DEVICE int tile_column(int element) { return lane_column() + column_offset(element); }

template <class T>
DITFUSE_DEVICE Operand as_operand(const Sums& sums) {
  Operand operand;
#pragma unroll
  for (int i = 0; i < kPerLane / 2; ++i) operand.pairs[i] = pack(sums.at[2 * i], sums.at[2 * i + 1], T{});
  return operand;
}

DITFUSE_DEVICE float row_max(float value) {
  value = fmaxf(value, shuffle_xor(value, kRowLaneStep));
  return fmaxf(value, shuffle_xor(value, 2 * kRowLaneStep));
}

DITFUSE_DEVICE float row_sum(float value) {
  value += shuffle_xor(value, kRowLaneStep);
  return value + shuffle_xor(value, 2 * kRowLaneStep);
}

#endif

}  // namespace ditfuse::gpu
