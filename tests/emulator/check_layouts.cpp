// Prints how many of the emulator's NVIDIA fragment positions differ from CUTLASS's, and how many were compared.
#include <cstdio>
#include <cute/tensor.hpp>

#include "layouts.h"

int main() {
  using Mma = cute::MMA_Traits<cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  int wrong = 0, compared = 0;
  // CUTLASS maps (lane, element) to one index; the two steps say how that index is made of row and column.
  const auto compare = [&](int theirs, emulator::Place ours, int row_step, int column_step) {
    wrong += theirs != ours.row * row_step + ours.column * column_step, ++compared;
  };
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      compare(Mma::BLayout{}(lane, i), emulator::mma_b(lane, i), 8, 1);
      compare(Mma::CLayout{}(lane, i), emulator::mma_c(lane, i), 1, 16);
    }
    for (int i = 0; i < 8; ++i) {
      compare(Mma::ALayout{}(lane, i), emulator::mma_a(lane, i), 1, 16);
      // These count bits.
      compare(cute::Copy_Traits<cute::SM75_U32x4_LDSM_N>::DstLayout{}(lane, 16 * i), emulator::ldmatrix(lane, i, false),
              128, 16);
      compare(cute::Copy_Traits<cute::SM75_U16x8_LDSM_T>::DstLayout{}(lane, 16 * i), emulator::ldmatrix(lane, i, true),
              128, 16);
    }
  }
  printf("%d of %d\n", wrong, compared);
}
