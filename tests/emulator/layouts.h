// Which matrix element each lane holds, for the instructions that the emulator models. `i` counts a lane's elements.
#pragma once

namespace emulator {

struct Place {
  int row, column;
};

// NVIDIA's PTX ISA, "Matrix fragments for mma.m16n8k16" and "ldmatrix". check_layouts.cpp compares these with CUTLASS.
constexpr Place mma_a(int lane, int i) { return {lane / 4 + i / 2 % 2 * 8, lane % 4 * 2 + i % 2 + i / 4 * 8}; }
constexpr Place mma_b(int lane, int i) { return {lane % 4 * 2 + i % 2 + i / 2 * 8, lane / 4}; }
constexpr Place mma_c(int lane, int i) { return {lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2}; }

// The row is also the lane that supplied its address.
constexpr Place ldmatrix(int lane, int i, bool transposed) {
  const int across = lane / 4, along = lane % 4 * 2 + i % 2, matrix = i / 2;
  return transposed ? Place{8 * matrix + along, across} : Place{8 * matrix + across, along};
}

// v_mfma_f32_16x16x16, as AMD's Matrix Instruction Calculator and IREE's MLIR layouts both give it.
constexpr Place mfma_a(int lane, int i) { return {lane % 16, lane / 16 * 4 + i}; }
constexpr Place mfma_b(int lane, int i) { return {lane / 16 * 4 + i, lane % 16}; }
constexpr Place mfma_d(int lane, int i) { return {lane / 16 * 4 + i, lane % 16}; }

}  // namespace emulator
