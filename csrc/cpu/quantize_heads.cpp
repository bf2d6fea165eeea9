// Queries or keys to int8, with a scale for each head of each token.
#include "cpu/kernels.h"
#include "cpu/quantize.h"

namespace ditfuse::DITFUSE_ISA {
namespace {

template <class T>
void run(const HeadsArgs& args, Share share) {
  const int64_t tokens = args.x.size[1], heads = args.x.size[2], width = args.x.size[3];
  float* const row = share.scratch;
  for (int64_t i = share.begin; i < share.end; ++i) {
    const int64_t batch = i / tokens, token = i % tokens;
    for (int64_t head = 0; head < heads; ++head) {
      const T* x = row_of<T>(args.x, batch, token, head);
      const float *minus = row_of<float>(args.minus, batch, head), *along = row_of<float>(args.along, batch, head);
      Vec dot = splat(0);
      for_columns(width, [&](auto columns) {
        columns.prefetch(following(x, args.x));
        const Vec v = columns.read(x);
        if (along) dot = fma(v, columns.read(along), dot);
        columns.write(row, minus ? v - columns.read(minus) : v);
      });
      if (along) row_of<float>(args.dots, batch, head)[token] = sum(dot);
      int8_t* out = row_of<int8_t>(args.out, batch, token, head);
      row_of<float>(args.out_scales, batch, head)[token] = write_int8(row, width, args.group, out);
    }
  }
}

}  // namespace

void quantize_heads(const HeadsArgs& args, Share share) {
  with_type(args.x.dtype, [&](auto x) { run<decltype(x)>(args, share); });
}

}  // namespace ditfuse::DITFUSE_ISA
