// Flash attention. A task takes a run of one head's queries past the keys that they attend to, a tile at a time.
//
// Queries lie along the lanes, so logits and outputs are held transposed. Then the softmax never reduces across
// lanes, and keys and values are only ever broadcast, which takes any head size and needs no transposed copy of them.
#include <float.h>

#include "cpu/exponential.h"
#include "cpu/kernels.h"

namespace ditfuse::DITFUSE_ISA {
namespace {

// The sums of one product: kRows rows of up to kStripe queries. They fill half to three quarters of the registers.
constexpr int kRows = 4, kStripe = kStripeVectors * kLanes;
constexpr int kAhead = 8;  // rows, when prefetching
static_assert(kStripe <= kWidestStripe && kTaskQueries % kLanes == 0 && kTileKeys % kRows == 0);

// Whether a 32-bit word holds two neighbours along the summed axis, which one instruction multiplies, or one float.
template <class T>
constexpr bool kPaired = false;
#ifdef __AVX512BF16__
template <>
constexpr bool kPaired<BFloat16> = true;
#else
Vec paired(Vec first, Vec second);
Vec dot_pairs(Vec a, Vec b, Vec sum);
#endif

inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t rounded_up(int64_t n, int64_t unit) { return (n + unit - 1) / unit * unit; }

// Calls finish(row, vector, sum over i of left[row * row_step + i * step] * right[i][vector]).
template <class T, int N, class Finish>
inline void multiply(const float* left, int64_t row_step, int64_t step, const float* right, int64_t depth,
                     Finish finish) {
  Vec sums[kRows][N] = {};
  for (int64_t i = 0; i < depth; ++i, left += step, right += N * kLanes) {
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row) {
      const Vec factor = splat(left[row * row_step]);
#pragma GCC unroll 4
      for (int n = 0; n < N; ++n) {
        if constexpr (kPaired<T>) {
          sums[row][n] = dot_pairs(factor, load(right + n * kLanes), sums[row][n]);
        } else {
          sums[row][n] = fma(factor, load(right + n * kLanes), sums[row][n]);
        }
      }
    }
  }
#pragma GCC unroll 4
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int n = 0; n < N; ++n) finish(row, n, sums[row][n]);
  }
}

template <class T>
class Attention {
 public:
  Attention(const AttentionArgs& args, AttentionTask task)
      : args_(args),
        task_(task),
        width_(args.q.size[3]),
        words_(kPaired<T> ? (width_ + 1) / 2 : width_),
        pitch_(task.pitch),
        kv_head_(task.head / (args.q.size[2] / args.k.size[2])),
        queries_(task.scratch),
        results_(queries_ + kTaskQueries * pitch_),
        keys_(results_ + kTaskQueries * pitch_),
        values_(keys_ + kTileKeys * pitch_),
        logits_(values_ + kTileKeys * pitch_) {}

  void run() {
    const int64_t length = args_.kv_lens.data ? integer_at(args_.kv_lens, task_.batch, 0) : args_.k.size[1];
    // Query r of the task sees the keys up to diagonal + r; without causal masking, that is past them all.
    diagonal_ = args_.causal ? task_.first + length - args_.q.size[1] : length;
    read_queries();
    const int64_t end = least(diagonal_ + task_.count, length), size = args_.block_size;
    const char* mask = nullptr;
    if (args_.block_mask.data) mask = row_of(args_.block_mask, task_.batch, task_.head, task_.first / size);
    for (int64_t key = 0; key < end;) {
      for (count_ = 0; count_ < kTileKeys && key < end;) {
        if (mask && !mask[key / size]) {
          key += size;
          continue;
        }
        const int64_t stop = least(mask ? key - key % size + size : end, least(end, key + kTileKeys - count_));
        while (key < stop) positions_[count_++] = key++;
      }
      if (!count_) break;
      read_tile();
      for (int64_t first = 0; first < task_.count; first += kStripe) add_tile<kStripeVectors>(first);
    }
    write_results();
  }

 private:
  // Of the stripe that starts at this query.
  int64_t lanes_from(int64_t first) const { return least(kStripe, rounded_up(task_.count - first, kLanes)); }

  // Rows lie too far apart for the processor's own prefetcher.
  void prefetch(const T* row) const {
    for (int64_t at = 0; at < width_; at += 64 / sizeof(T)) Full{at}.prefetch(row);
  }

  T* query_row(const View& view, int64_t query) const {
    return row_of<T>(view, task_.batch, task_.first + least(query, task_.count - 1), task_.head);
  }

  // As words_ words.
  void read_row(const T* row, float* to) const {
    if constexpr (kPaired<T>) {
      to[words_ - 1] = 0;
      memcpy(to, row, width_ * sizeof(T));
    } else {
      for_columns(width_, [=](auto columns) { columns.write(to, columns.read(row)); });
    }
  }

  void read_queries() {
    const int64_t padded = rounded_up(task_.count, kLanes);
    memset(results_, 0, padded * pitch_ * sizeof(float));
    for (int64_t query = 0; query < padded; ++query) {
      const int64_t lane = query % kStripe, lanes = lanes_from(query - lane);
      prefetch(query_row(args_.q, query + kAhead));
      read_row(query_row(args_.q, query), keys_);
      float* column = queries_ + (query - lane) * pitch_ + lane;
      for (int64_t word = 0; word < words_; ++word) column[word * lanes] = keys_[word];
      top_[query] = -FLT_MAX, total_[query] = 0;  // With a finite top, hidden keys weigh 0 rather than NaN.
    }
  }

  // Filled up to whole rows of a product with repeats of the last key, which weigh nothing.
  void read_tile() {
    const auto row = [&](const View& view, int64_t i) {
      return row_of<T>(view, task_.batch, positions_[least(i, count_ - 1)], kv_head_);
    };
    for (int64_t i = 0; i < rounded_up(count_, kRows); ++i) {
      prefetch(row(args_.k, i + kAhead)), prefetch(row(args_.v, i + kAhead));
      bias_[i] = args_.key_bias.data && i < count_ ? float_at(args_.key_bias, task_.batch, positions_[i]) : 0;
      read_row(row(args_.k, i), keys_ + i * pitch_);
      if constexpr (!kPaired<T>) {
        read_row(row(args_.v, i), values_ + i * pitch_);
      } else if (i % 2) {
        const T *first = row(args_.v, i - 1), *second = row(args_.v, i);
        float* to = values_ + i / 2 * pitch_;
        for_columns(width_,
                    [=](auto columns) { columns.write(to, paired(columns.read(first), columns.read(second))); });
      }
    }
  }

  template <int N>
  void add_tile(int64_t first) {
    constexpr int kWidth = N * kLanes;
    if constexpr (N > 1) {
      if (lanes_from(first) < kWidth) return add_tile<N - 1>(first);
    }
    const int64_t keys = rounded_up(count_, kRows), pitch = pitch_;
    const Vec scale = splat(args_.scale);
    for (int64_t key = 0; key < keys; key += kRows) {
      float* to = logits_ + key * kWidth;
      const float* bias = bias_ + key;
      multiply<T, N>(keys_ + key * pitch, pitch, 1, queries_ + first * pitch, words_, [=](int row, int n, Vec sum) {
        store(to + row * kWidth + n * kLanes, fma(sum, scale, splat(bias[row])));
      });
    }
    for (int64_t key = keys - 1; key >= 0; --key) {
      const int64_t hidden = key < count_ ? least(positions_[key] - diagonal_ - first, kWidth) : kWidth;
      if (hidden <= 0) break;
      for (int64_t lane = 0; lane < hidden; ++lane) logits_[key * kWidth + lane] = -INFINITY;
    }
    Vec decay[N];
    weigh<N>(first, keys, decay);
    for (int64_t channel = 0; channel < width_; channel += kRows) {
      float* to = results_ + first * pitch + channel * kWidth;
      multiply<T, N>(values_ + channel, 1, pitch, logits_, kPaired<T> ? keys / 2 : keys, [&](int row, int n, Vec sum) {
        float* result = to + row * kWidth + n * kLanes;
        store(result, fma(load(result), decay[n], sum));
      });
    }
  }

  // Turns logits into weights relative to each query's new top, and gives the factor for what was gathered before.
  template <int N>
  void weigh(int64_t first, int64_t keys, Vec (&decay)[N]) {
    const auto at = [logits = logits_](int64_t key, int n) { return logits + (key * N + n) * kLanes; };
    Vec top[N], total[N] = {};
    for (int n = 0; n < N; ++n) top[n] = load(top_ + first + n * kLanes);
    for (int64_t key = 0; key < keys; ++key) {
      for (int n = 0; n < N; ++n) top[n] = at_least(load(at(key, n)), top[n]);
    }
    const auto weight = [&](const float* logit, int n) { return power_of_two((load(logit) - top[n]) * splat(kLog2E)); };
    for (int64_t key = 0; key < keys; key += 2) {
#pragma GCC unroll 4
      for (int n = 0; n < N; ++n) {
        const Vec even = weight(at(key, n), n), odd = weight(at(key + 1, n), n);
        total[n] = total[n] + (even + odd);
        if constexpr (kPaired<T>) {
          store(at(key / 2, n), paired(even, odd));
        } else {
          store(at(key, n), even), store(at(key + 1, n), odd);
        }
      }
    }
    for (int n = 0; n < N; ++n) {
      const int64_t query = first + n * kLanes;
      decay[n] = weight(top_ + query, n);
      store(top_ + query, top[n]);
      store(total_ + query, fma(load(total_ + query), decay[n], total[n]));
    }
  }

  void write_results() {
    float *const row = keys_, *const lse = row_of<float>(args_.lse, task_.batch, task_.head);
    for (int64_t query = 0; query < task_.count; ++query) {
      const int64_t lane = query % kStripe, lanes = lanes_from(query - lane);
      const float* column = results_ + (query - lane) * pitch_ + lane;
      for (int64_t channel = 0; channel < width_; ++channel) row[channel] = column[channel * lanes];
      const Vec total = splat(total_[query] == 0 ? 1 : total_[query]);
      T* out = query_row(args_.out, query);
      prefetch(query_row(args_.out, query + kAhead));
      for_columns(width_, [=](auto columns) { columns.write(out, columns.read(row) / total); });
      if (lse) lse[task_.first + query] = top_[query] + logf(total_[query]);
    }
  }

  const AttentionArgs& args_;
  const AttentionTask task_;
  const int64_t width_, words_, pitch_, kv_head_;
  // Each stripe of queries and of results is [channel][query], and the logits of one are [key][query].
  float *const queries_, *const results_, *const keys_, *const values_, *const logits_;
  float top_[kTaskQueries], total_[kTaskQueries], bias_[kTileKeys];
  int64_t positions_[kTileKeys], count_ = 0, diagonal_ = 0;
};

}  // namespace

void attention(const AttentionArgs& args, AttentionTask task) {
  with_type(args.q.dtype, [&](auto q) { Attention<decltype(q)>(args, task).run(); });
}

}  // namespace ditfuse::DITFUSE_ISA
