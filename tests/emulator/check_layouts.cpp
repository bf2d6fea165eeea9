// Prints how many of the emulator's NVIDIA layouts, and the Hopper kernel's, differ from CuTe's, and of how many.
#include <cstdio>
#include <cute/tensor.hpp>

#include "common/descriptors.h"
#include "layouts.h"

int wrong = 0, compared = 0;

void compare(uint64_t theirs, uint64_t ours) { wrong += theirs != ours, ++compared; }

// A tile of 128 x 128 as CuTe lays it out for the 128-byte swizzle, indexed by (the other axis, the summed one).
template <cute::GMMA::Major kMajor, class Layout>
void compare_operand(Layout layout) {
  using namespace ditfuse::gpu;
  constexpr bool kRowsSummed = kMajor == cute::GMMA::Major::MN;
  alignas(1024) static cute::half_t memory[128 * 128];
  const auto tile = cute::make_tensor(cute::make_smem_ptr(memory), layout);
  const auto offset = [&](const cute::half_t* element) { return 2 * (element - memory); };
  for (int step = 0; step < 8; ++step) {
    const auto part = cute::local_tile(tile, cute::Shape<cute::_128, cute::_16>{}, cute::make_coord(0, step));
    const uint64_t ours = kRowsSummed ? moved(summing_rows(0), 16 * step, 0) : moved(summing_columns(0), 0, 16 * step);
    compare(cute::GMMA::make_gmma_desc<kMajor>(part).desc_ + offset(&part(0, 0)) / 16, ours);
    for (int i = 0; i < 128 * 16; ++i) {
      const int mn = i / 16, k = i % 16, summed = 16 * step + k;
      compare(offset(&part(mn, k)), emulator::operand_address(ours, mn, k, kRowsSummed));
      compare(offset(&part(mn, k)), kRowsSummed ? tile_offset(summed, mn) : tile_offset(mn, summed));
    }
  }
}

void compare_wgmma() {
  using namespace cute;
  const auto index = [](emulator::Place place) { return place.row + 64 * place.column; };
  for (int thread = 0; thread < 128; ++thread) {
    for (int i = 0; i < 8; ++i) compare(GMMA::ALayout_64x16{}(thread, i), index(emulator::wgmma_a(thread, i)));
    for (int i = 0; i < 64; ++i) compare(GMMA::CLayout_64x128{}(thread, i), index(emulator::wgmma_d(thread, i)));
    for (int i = 0; i < 32; ++i) compare(GMMA::CLayout_64x64{}(thread, i), index(emulator::wgmma_d(thread, i)));
  }
  const Shape<_128, _128> shape;
  compare_operand<GMMA::Major::K>(tile_to_shape(GMMA::Layout_K_SW128_Atom<half_t>{}, shape));
  compare_operand<GMMA::Major::MN>(tile_to_shape(GMMA::Layout_MN_SW128_Atom<half_t>{}, shape, Step<_2, _1>{}));
}

int main() {
  using Mma = cute::MMA_Traits<cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  using Int8Mma = cute::MMA_Traits<cute::SM80_16x8x32_S32S8S8S32_TN>;
  compare_wgmma();
  // CUTLASS maps (lane, element) to one index; the two steps say how that index is made of row and column.
  const auto compare = [&](int theirs, emulator::Place ours, int row_step, int column_step) {
    ::compare(theirs, ours.row * row_step + ours.column * column_step);
  };
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      compare(Mma::BLayout{}(lane, i), emulator::mma_b(lane, i), 8, 1);
      compare(Mma::CLayout{}(lane, i), emulator::mma_c(lane, i), 1, 16);
    }
    for (int i = 0; i < 16; ++i) {
      compare(Int8Mma::ALayout{}(lane, i), emulator::byte_mma_a(lane, i), 1, 16);
      compare(Int8Mma::BLayout{}(lane, i / 2), emulator::byte_mma_b(lane, i / 2), 8, 1);
      compare(Int8Mma::CLayout{}(lane, i / 4), emulator::mma_c(lane, i / 4), 1, 16);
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
