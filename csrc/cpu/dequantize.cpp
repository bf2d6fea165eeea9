// Widens the rows of a quantised file, 32 values at a time. ops/_dequantize.py describes the formats.
#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace ditfuse::DITFUSE_ISA {
namespace {

constexpr int kRun = 32;

float half_at(const uint8_t* bytes) { return widen(Half{static_cast<uint16_t>(bytes[0] | bytes[1] << 8)}); }

// Moved to these places, an e4m3's bits are an fp16 of 1/256 its value, subnormals too.
Half small_e4m3(uint8_t bits) {
  const uint16_t magnitude = bits & 0x7f;
  return {static_cast<uint16_t>((bits & 0x80) << 8 | (magnitude == 0x7f ? 0x7e00 : magnitude << 7))};
}

template <bool kFifthBit>
void q4_k_or_q5_k(const uint8_t* block, int run, float* __restrict to) {
  const uint8_t *packed = block + 4, *high = block + 16, *low = high + (kFifthBit ? 32 : 0) + run / 2 * 32;
  const int scale = run < 4 ? packed[run] & 63 : (packed[run + 4] & 15) | packed[run - 4] >> 6 << 4;
  const int minimum = run < 4 ? packed[run + 4] & 63 : packed[run + 4] >> 4 | packed[run] >> 6 << 4;
  const float step = half_at(block) * scale, origin = half_at(block + 2) * minimum;
  for (int i = 0; i < kRun; ++i) {
    to[i] = step * ((low[i] >> run % 2 * 4 & 15) | (kFifthBit ? (high[i] >> run & 1) << 4 : 0)) - origin;
  }
}

void q6_k(const uint8_t* block, int run, float* __restrict to) {
  const uint8_t *low = block + run / 4 * 64 + run % 2 * 32, *high = block + 128 + run / 4 * 32;
  const auto* scales = reinterpret_cast<const int8_t*>(block + 192 + 2 * run);
  const float first = half_at(block + 208) * scales[0], second = half_at(block + 208) * scales[1];
  for (int i = 0; i < kRun; ++i) {
    const int level = (low[i] >> run / 2 % 2 * 4 & 15) | (high[i] >> run % 4 * 2 & 3) << 4;
    to[i] = (i < 16 ? first : second) * (level - 32);
  }
}

void nvfp4(const uint8_t* pairs, const uint8_t* scales, int64_t count, float* __restrict to) {
  static constexpr float kLevels[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
  for (int first = 0; first < count; first += 16) {
    const float scale = 256 * widen(small_e4m3(scales[first / 16]));
    for (int i = first; i < first + 16; ++i) to[i] = scale * kLevels[pairs[i / 2] >> (1 - i % 2) * 4 & 15];
  }
}

void widen_blocks(Packing packing, const uint8_t* row, int64_t width, float* __restrict to) {
  for (int64_t run = 0; run * kRun < width; ++run, to += kRun) {
    if (packing == Packing::q4_0) {
      const uint8_t* block = row + run * 18;
      const float step = half_at(block);
      for (int i = 0; i < 16; ++i) {
        to[i] = step * ((block[2 + i] & 15) - 8);
        to[i + 16] = step * ((block[2 + i] >> 4) - 8);
      }
    } else if (packing == Packing::q8_0) {
      const uint8_t* block = row + run * 34;
      const float step = half_at(block);
      for (int i = 0; i < kRun; ++i) to[i] = step * static_cast<int8_t>(block[2 + i]);
    } else if (packing == Packing::q4_k) {
      q4_k_or_q5_k<false>(row + run / 8 * 144, run % 8, to);
    } else if (packing == Packing::q5_k) {
      q4_k_or_q5_k<true>(row + run / 8 * 176, run % 8, to);
    } else if (packing == Packing::q6_k) {
      q6_k(row + run / 8 * 210, run % 8, to);
    } else {
      nvfp4(row + run * 16, row + width / 2 + run * 2, width - run * kRun < kRun ? 16 : kRun, to);
    }
  }
}

template <class T>
void run(const DequantizeArgs& args, Share share) {
  const int64_t width = args.out.size[1];
  float* const wide = share.scratch;
  Half* __restrict const halves = reinterpret_cast<Half*>(share.scratch + share.scratch_pitch);
  for (int64_t i = share.begin; i < share.end; ++i) {
    const uint8_t* row = row_of<uint8_t>(args.raw, i, 0);
    T* out = row_of<T>(args.out, i, 0);
    const Vec scale = splat(args.scales.data ? *row_of<float>(args.scales, i, 0) : 1);
    const auto write = [=](const auto* values, Vec gain) {
      for_columns(width, [=](auto columns) { columns.write(out, columns.read(values) * gain * scale); });
    };
    if (args.packing == Packing::e4m3) {
      for (int64_t at = 0; at < width; ++at) halves[at] = small_e4m3(row[at]);
      write(halves, splat(256));
    } else if (args.packing == Packing::e5m2) {
      for (int64_t at = 0; at < width; ++at) halves[at].bits = row[at] << 8;
      write(halves, splat(1));
    } else {
      widen_blocks(args.packing, row, width, wide);
      write(wide, splat(1));
    }
  }
}

}  // namespace

void dequantize(const DequantizeArgs& args, Share share) {
  with_type(args.out.dtype, [&](auto out) { run<decltype(out)>(args, share); });
}

}  // namespace ditfuse::DITFUSE_ISA
