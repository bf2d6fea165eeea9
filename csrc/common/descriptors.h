// How Hopper's matrix instructions are told of an operand in shared memory (PTX ISA, "Matrix Descriptor Format").
//
// A tile is 128 rows of 16-bit elements, stored as slabs of 64 columns. So a row of a slab is 128 bytes, and its
// 16-byte chunks are permuted by the row's number. That is the 128-byte swizzle, in which the copy engine writes.
#pragma once

#include "common/float16.h"

namespace ditfuse::gpu {

constexpr int kSlabRows = 128, kSlabColumns = 64, kSlabPitch = 2 * kSlabColumns, kSlabBytes = kSlabRows * kSlabPitch;
// The swizzle repeats after 8 rows, and is of address bits, so a tile must start at a multiple of this.
constexpr int kSwizzleBytes = 8 * kSlabPitch;

DITFUSE_INLINE constexpr int tile_offset(int row, int column) {
  return column / kSlabColumns * kSlabBytes + row * kSlabPitch + (column % kSlabColumns * 2 ^ row % 8 * 16);
}

DITFUSE_INLINE constexpr uint64_t descriptor(uint32_t address, uint64_t leading_bytes, uint64_t stride_bytes) {
  constexpr uint64_t kSwizzle128 = 1;
  return (address & 0x3ffff) >> 4 | leading_bytes >> 4 << 16 | stride_bytes >> 4 << 32 | kSwizzle128 << 62;
}

// An operand whose columns are summed over, as those of queries and keys are. The leading offset is not used.
DITFUSE_INLINE constexpr uint64_t summing_columns(uint32_t tile) { return descriptor(tile, 16, kSwizzleBytes); }

// One whose rows are summed over, as those of values are.
DITFUSE_INLINE constexpr uint64_t summing_rows(uint32_t tile) { return descriptor(tile, kSlabBytes, kSwizzleBytes); }

// The part of that operand from this row, a multiple of 8, and this column on.
DITFUSE_INLINE constexpr uint64_t moved(uint64_t operand, int row, int column) {
  return operand + (tile_offset(row, column) >> 4);
}

}  // namespace ditfuse::gpu
