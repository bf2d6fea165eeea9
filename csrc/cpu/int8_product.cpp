// The product of int8 rows and int8 weights, with the scales, the bias and the activation applied to the finished sums.
//
// Weights stay as files have them, and a few panels of them at a time are transposed. Blocks of tokens then go past
// those, a stretch of the depth at a time, so that a panel's stretch stays in the first-level cache.
#include "cpu/exponential.h"
#include "cpu/kernels.h"
#include "cpu/multiply.h"

namespace ditfuse::DITFUSE_ISA {
namespace {

constexpr int kVectors = kLanes == 16 ? 4 : 2, kPanel = kVectors * kLanes;
constexpr int kStripRows = 6, kStretch = kLanes == 16 ? 128 : 256, kBlockPitch = kStretch + 16;  // in words
static_assert(kPanel <= kWidestPanel && kBlockPitch <= kWidestBlock && kBlockTokens % kStripRows == 0);

void add_strip(const float* strip, const float* panel, int64_t words, float* sums) {
  multiply<kInt8Word, kStripRows, kVectors>(strip, kBlockPitch, 1, panel, words, [=](int row, int n, Vec sum) {
    float* to = sums + row * kPanel + n * kLanes;
    store(to, add_integers(load(to), sum));
  });
}

// A panel is [word][column], and then these rows.
enum Extra { kOffsets, kScales, kBiases, kExtraRows };
static_assert(kExtraRows <= kPanelExtraRows);

template <class T, Activation kActivation>
class Product {
  // For SwiGLU, the first half of a panel has gates and the second their values.
  static constexpr int kResults = kActivation == Activation::swiglu ? kPanel / 2 : kPanel;

 public:
  Product(const ProductArgs& args, ProductTask task)
      : args_(args),
        task_(task),
        depth_(args.x.size[2]),
        words_(words_for(depth_)),
        panel_words_((words_ + kExtraRows) * kPanel),
        block_(task.scratch),
        sums_(block_ + kBlockTokens * kWidestBlock),
        rows_(sums_ + kBlockTokens * kPackedColumns),
        panels_(rows_ + kTurnedRows * task.pitch) {}

  void run() {
    const int64_t at_once = least(kPackedColumns / kPanel, task_.packed_words / panel_words_) * kResults;
    for (int64_t first = task_.first_column; first < task_.end_column; first += at_once) {
      const int64_t panels = (least(at_once, task_.end_column - first) + kResults - 1) / kResults;
      for (int64_t i = 0; i < panels; ++i) pack(first + i * kResults, panels_ + i * panel_words_);
      for (int64_t token = task_.first_token; token < task_.end_token; token += kBlockTokens) {
        const int64_t tokens = least(kBlockTokens, task_.end_token - token);
        sum_block(token, tokens, first, panels);
        for (int64_t row = 0; row < tokens; ++row) write_row(token + row, row, first, panels);
      }
    }
  }

 private:
  float* sums_at(int64_t panel, int64_t row) const { return sums_ + (panel * kBlockTokens + row) * kPanel; }

  template <class Element>
  Element* token_row(const View& view, int64_t token) const {
    return row_of<Element>(view, token / args_.x.size[1], token % args_.x.size[1]);
  }

  // Columns past the last repeat it. A few are turned at once, so that their words are written side by side.
  void pack(int64_t first, float* panel) const {
    const int64_t columns = args_.out.size[2];
    float* extras = panel + words_ * kPanel;
    for (int lane = 0; lane < kPanel; lane += kTurnedRows) {
      for (int i = 0; i < kTurnedRows; ++i) {
        const int64_t row = least(first + (lane + i) % kResults, columns - 1) + lane / kResults * columns;
        as_words<false>(row_of<int8_t>(args_.weight, row, 0), depth_, rows_ + i * task_.pitch);
        extras[kScales * kPanel + lane + i] = *row_of<float>(args_.weight_scales, row, 0);
        extras[kBiases * kPanel + lane + i] = args_.bias.data ? float_at(args_.bias, row, 0) : 0;
      }
      for (int64_t word = 0; word < words_; ++word) {
        for (int i = 0; i < kTurnedRows; ++i) panel[word * kPanel + lane + i] = rows_[i * task_.pitch + word];
      }
    }
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      store(extras + kOffsets * kPanel + lane, offset_of(panel + lane, kPanel, words_));
    }
  }

  // The last strip is filled up with repeats of the last token.
  void sum_block(int64_t first, int64_t tokens, int64_t column, int64_t panels) const {
    const int64_t rows = rounded_up(tokens, kStripRows);
    const int8_t *x[kBlockTokens], *next_x[kBlockTokens];
    const T* out[kBlockTokens];
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t token = first + least(row, tokens - 1);
      x[row] = token_row<int8_t>(args_.x, token);
      next_x[row] = token_row<int8_t>(args_.x, least(token + kBlockTokens, task_.end_token - 1));
      out[row] = token_row<T>(args_.out, token) + column;
    }
    for (int64_t i = 0; i < panels; ++i) memset(sums_at(i, 0), 0, rows * kPanel * sizeof(float));
    for (int64_t word = 0; word < words_; word += kStretch) {
      const int64_t start = word * kIntegersPerWord, count = least(kStretch * kIntegersPerWord, depth_ - start);
      const bool is_last = start + count == depth_;
      for (int64_t row = 0; row < rows; ++row) as_words<true>(x[row] + start, count, block_ + row * kBlockPitch);
      for (int64_t i = 0; i < panels; ++i) {
        const float* panel = panels_ + i * panel_words_ + word * kPanel;
        for (int64_t strip = 0; strip < rows; strip += kStripRows) {
          // Rows lie too far apart for the processor's own prefetcher, so each panel asks for its share of what is
          // next.
          for (int64_t row = strip; row < strip + kStripRows; ++row) {
            const int8_t* next = is_last ? next_x[row] : x[row] + start + count;
            for (int64_t at = 64 * i; at < kStretch * kIntegersPerWord; at += 64 * panels) Full{at}.prefetch(next);
            for (int at = 0; is_last && at < kResults; at += 64 / sizeof(T)) Full{i * kResults + at}.prefetch(out[row]);
          }
          add_strip(block_ + strip * kBlockPitch, panel, words_for(count), sums_at(i, strip));
        }
      }
    }
  }

  void write_row(int64_t token, int64_t row, int64_t first, int64_t panels) const {
    const Vec scale = splat(*token_row<float>(args_.x_scales, token));
    T* const out = token_row<T>(args_.out, token);
    for (int64_t i = 0, column = first; i < panels; ++i, column += kResults) {
      const float *sums = sums_at(i, row), *extras = panels_ + i * panel_words_ + words_ * kPanel;
      const auto linear = [&](int64_t at) {
        const Vec sum = difference_of_integers(load(sums + at), load(extras + kOffsets * kPanel + at));
        return fma(sum * scale, load(extras + kScales * kPanel + at), load(extras + kBiases * kPanel + at));
      };
      for_columns(least(kResults, task_.end_column - column), [&](auto columns) {
        Vec y = linear(columns.at);
        if constexpr (kActivation == Activation::gelu) y = gelu(y);
        if constexpr (kActivation == Activation::swiglu) y = silu(y) * linear(columns.at + kResults);
        columns.write(out + column, y);
      });
    }
  }

  const ProductArgs& args_;
  const ProductTask task_;
  const int64_t depth_, words_, panel_words_;
  // A block is [token][word], and its sums are [panel][token][column].
  float *const block_, *const sums_, *const rows_, *const panels_;
};

}  // namespace

void int8_product(const ProductArgs& args, ProductTask task) {
  with_type(args.out.dtype, [&](auto out) {
    using T = decltype(out);
    if (args.activation == Activation::gelu) return Product<T, Activation::gelu>(args, task).run();
    if (args.activation == Activation::swiglu) return Product<T, Activation::swiglu>(args, task).run();
    Product<T, Activation::none>(args, task).run();
  });
}

}  // namespace ditfuse::DITFUSE_ISA
