// Which matrix element each lane holds, for the instructions that the emulator models. `i` counts a lane's elements.
#pragma once

#include <cstdint>

namespace emulator {

struct Place {
  int row, column;
};

// NVIDIA's PTX ISA, "Matrix fragments for mma.m16n8k16" and "ldmatrix". check_layouts.cpp compares these with CUTLASS.
constexpr Place mma_a(int lane, int i) { return {lane / 4 + i / 2 % 2 * 8, lane % 4 * 2 + i % 2 + i / 4 * 8}; }
constexpr Place mma_b(int lane, int i) { return {lane % 4 * 2 + i % 2 + i / 2 * 8, lane / 4}; }
constexpr Place mma_c(int lane, int i) { return {lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2}; }

// The same for mma.m16n8k32, whose elements are bytes.
constexpr Place byte_mma_a(int lane, int i) { return {lane / 4 + i / 4 % 2 * 8, lane % 4 * 4 + i % 4 + i / 8 * 16}; }
constexpr Place byte_mma_b(int lane, int i) { return {lane % 4 * 4 + i % 4 + i / 4 * 16, lane / 4}; }

// The row is also the lane that supplied its address.
constexpr Place ldmatrix(int lane, int i, bool transposed) {
  const int across = lane / 4, along = lane % 4 * 2 + i % 2, matrix = i / 2;
  return transposed ? Place{8 * matrix + along, across} : Place{8 * matrix + across, along};
}

// The PTX ISA's "Asynchronous Warpgroup Level Matrix Instructions". `thread` counts within the warpgroup.
constexpr Place wgmma_a(int thread, int i) {
  return {thread / 32 * 16 + mma_a(thread % 32, i).row, mma_a(thread % 32, i).column};
}
constexpr Place wgmma_d(int thread, int i) {
  return {thread / 32 * 16 + mma_c(thread % 32, i % 4).row, i / 4 * 8 + mma_c(thread % 32, i % 4).column};
}

// A swizzle of 128, 64 or 32 bytes exchanges 16-byte chunks by the three, two or one address bits from bit 7 on.
constexpr uint32_t swizzled(uint32_t address, uint32_t bytes) {
  return address ^ (address >> 7 & (bytes / 16 - 1)) << 4;
}

// The shared address of a 16-bit element of a wgmma operand. k is the axis that is summed over, and mn the other.
constexpr uint32_t operand_address(uint64_t descriptor, int mn, int k, bool mn_major) {
  const auto field = [&](int bit) -> uint32_t { return (descriptor >> bit & 0x3fff) << 4; };
  const uint32_t start = field(0), leading = field(16), stride = field(32), mode = descriptor >> 62;
  const uint32_t bytes = mode ? 256 >> mode : 16, in_row = bytes / 2;
  if (!mode && mn_major) return start + mn / 8 * stride + mn % 8 * 2 + k / 8 * leading + k % 8 * 16;
  if (!mode) return start + mn / 8 * stride + mn % 8 * 16 + k / 8 * leading + k % 8 * 2;
  if (mn_major)
    return swizzled(start + mn / in_row * leading + mn % in_row * 2 + k / 8 * stride + k % 8 * bytes, bytes);
  return swizzled(start + mn / 8 * stride + mn % 8 * bytes + k * 2, bytes);
}

// v_mfma_f32_16x16x16, as AMD's Matrix Instruction Calculator and IREE's MLIR layouts both give it.
constexpr Place mfma_a(int lane, int i) { return {lane % 16, lane / 16 * 4 + i}; }
constexpr Place mfma_b(int lane, int i) { return {lane / 16 * 4 + i, lane % 16}; }
constexpr Place mfma_d(int lane, int i) { return {lane / 16 * 4 + i, lane % 16}; }

}  // namespace emulator
