// Products of 16 x 16 tiles by one wave, on NVIDIA's mma.sync or AMD's MFMA.
//
// A lane holds element e of a tile at row slot_row(row_slot(e)) and column lane_column() + column_offset(e), for sums
// and for left operands alike, so one product's result can feed the next without leaving its registers. `at(row,
// column)` gives a shared address, and `tile_at(column)` the `at` of the tile that begins there.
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

// Both operands of a product are read 16 bytes a lane, so they have the same order of columns, which is all it needs.
constexpr int kDepth = 2 * kTile;
struct Operands {
  Operand at[kDepth / kTile];
};

template <class At>
DITFUSE_DEVICE Operands load_left(At at) {
  const uint4 bits = *reinterpret_cast<const uint4*>(at(slot_row(0), 2 * lane_column()));
  return {{{{bits.x, bits.y}}, {{bits.z, bits.w}}}};
}

// A right operand that is stored transposed, as keys are.
template <class At>
DITFUSE_DEVICE Operands load_right_transposed(At at) {
  return load_left(at);
}

// Calls body(n, right operand) for the tiles of 16 rows of kWidth. There is no transposing load, so a lane reads
// neighbouring columns at once and gives one to each tile: column c of tile n is the rows' c * tiles + n.
template <int kWidth, class TileAt, class Body>
DITFUSE_DEVICE void for_right_tiles(TileAt tile_at, Body body) {
  constexpr int kTiles = kWidth / kTile;
  struct alignas(2 * kTiles) Run {
    uint32_t pairs[kTiles / 2];
  } rows[kPerLane];
#pragma unroll
  for (int e = 0; e < kPerLane; ++e)
    rows[e] = *reinterpret_cast<const Run*>(tile_at(0)(lane_column() + e, slot_row(0) * kTiles));
#pragma unroll
  for (int n = 0; n < kTiles; ++n) {
    const auto pair = [&](int e) { return join_halves(rows[e].pairs[n / 2], rows[e + 1].pairs[n / 2], n % 2); };
    body(n, Operand{{pair(0), pair(2)}});
  }
}

// Of products with those tiles, back in the rows' own order.
template <class T, int kTiles, class TileAt>
DITFUSE_DEVICE void store_products(const Sums (&sums)[kTiles], TileAt tile_at) {
#pragma unroll
  for (int e = 0; e < kPerLane; ++e) {
    uint32_t* to = reinterpret_cast<uint32_t*>(tile_at(0)(slot_row(0), (lane_column() + e) * kTiles));
#pragma unroll
    for (int n = 0; n < kTiles; n += 2) to[n / 2] = pack(sums[n].at[e], sums[n + 1].at[e], T{});
  }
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

constexpr int kDepth = kTile;
struct Operands {
  Operand at[kDepth / kTile];
};

template <class At>
DITFUSE_DEVICE Operands load_left(At at) {
  Operands operands;
  ldmatrix_x4(operands.at[0].pairs, at(lane() % 16, lane() / 16 * 8));
  return operands;
}

template <class At>
DITFUSE_DEVICE Operands load_right_transposed(At at) {
  Operands operands;
  ldmatrix_x4(operands.at[0].pairs, at(lane() % 8 + lane() / 16 * 8, lane() / 8 % 2 * 8));
  return operands;
}

template <int kWidth, class TileAt, class Body>
DITFUSE_DEVICE void for_right_tiles(TileAt tile_at, Body body) {
#pragma unroll
  for (int n = 0; n < kWidth / kTile; ++n) {
    Operand operand;
    ldmatrix_x4_trans(operand.pairs, tile_at(n * kTile)(lane() % 16, lane() / 16 * 8));
    body(n, operand);
  }
}

template <class T, int kTiles, class TileAt>
DITFUSE_DEVICE void store_products(const Sums (&sums)[kTiles], TileAt tile_at) {
#pragma unroll
  for (int n = 0; n < kTiles; ++n) {
#pragma unroll
    for (int e = 0; e < kPerLane; e += 2) {
      char* to = tile_at(n * kTile)(slot_row(row_slot(e)), lane_column() + column_offset(e));
      *reinterpret_cast<uint32_t*>(to) = pack(sums[n].at[e], sums[n].at[e + 1], T{});
    }
  }
}

template <class T>
DITFUSE_DEVICE void multiply_add(Sums& sums, const Operand& left, const Operand& right) {
  mma_m16n8k16(sums.at, left.pairs, right.pairs[0], right.pairs[1], T{});
  mma_m16n8k16(sums.at + 4, left.pairs, right.pairs[2], right.pairs[3], T{});
}

#endif

template <class T>
DITFUSE_DEVICE void multiply_add(Sums& sums, const Operands& left, const Operands& right) {
#pragma unroll
  for (int i = 0; i < kDepth / kTile; ++i) multiply_add<T>(sums, left.at[i], right.at[i]);
}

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
