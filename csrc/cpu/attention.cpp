// Flash attention. A task takes a run of one head's queries past the keys that they attend to, a tile at a time.
//
// Queries lie along the lanes, so logits and outputs are held transposed. Then the softmax never reduces across
// lanes, and keys and values are only ever broadcast, which takes any head size and needs no transposed copy of them.
#include <float.h>

#include "cpu/exponential.h"
#include "cpu/kernels.h"
#include "cpu/multiply.h"

namespace ditfuse::DITFUSE_ISA {
namespace {

// The sums of one product: kRows rows of up to kStripe queries. They fill half to three quarters of the registers.
constexpr int kRows = 4, kStripe = kStripeVectors * kLanes;
constexpr int kAhead = 8;  // rows, when prefetching
static_assert(kStripe <= kWidestStripe && kTaskQueries % kLanes == 0 && kTileKeys % kRows == 0);

template <class T>
constexpr Word kWordOf = Word::single;
template <>
constexpr Word kWordOf<int8_t> = kInt8Word;
#ifdef __AVX512BF16__
template <>
constexpr Word kWordOf<BFloat16> = Word::bf16_pair;
#endif

// Without VNNI, each product of integers needs a register of its own before it is added.
template <Word kWord>
constexpr int kRowsFor = kWord == Word::int16_pair && kIntegersPerWord == 2 && kLanes == 8 ? 3 : kRows;

// As 16-bit integers, a tile's weights and values go up to these, so that no sum overflows.
constexpr float kLargestWeight = 8192, kLargestValue = 2047;
static_assert(kTileKeys * kLargestWeight * kLargestValue < 0x1p31f);

inline Vec rounded_pair(Vec first, Vec second, Vec gain) {
  return low_halves(fma(first, gain, splat(kRoundingMagic)), fma(second, gain, splat(kRoundingMagic)));
}

// Q is the type of the queries and keys, and T that of the values and the output.
template <class Q, class T, class Args, Word kValueWord = kWordOf<T>>
class Attention {
  static constexpr bool kInt8 = sizeof(Q) == 1;
  static constexpr bool kPaired = kValueWord == Word::bf16_pair, kRounded = kValueWord == Word::int16_pair;
  static constexpr int kKeyRows = kRowsFor<kWordOf<Q>>, kChannelRows = kRowsFor<kValueWord>;

 public:
  Attention(const Args& args, AttentionTask task)
      : args_(args),
        task_(task),
        width_(args.q.size[3]),
        words_(kInt8     ? words_for(width_)
               : kPaired ? (width_ + 1) / 2
                         : width_),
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
  template <class Element>
  void prefetch(const Element* row) const {
    for (int64_t at = 0; at < width_; at += 64 / sizeof(Element)) Full{at}.prefetch(row);
  }

  int64_t position_of(int64_t query) const { return task_.first + least(query, task_.count - 1); }

  template <class Element>
  Element* query_row(const View& view, int64_t query) const {
    return row_of<Element>(view, task_.batch, position_of(query), task_.head);
  }

  template <bool kIsLeft, class Element>
  void read_words(const Element* row, float* to) const {
    if constexpr (sizeof(Element) == 1) {
      as_words<kIsLeft>(row, width_, to);
    } else if constexpr (kPaired) {
      to[words_ - 1] = 0;
      memcpy(to, row, width_ * sizeof(Element));
    } else {
      for_columns(width_, [=](auto columns) { columns.write(to, columns.read(row)); });
    }
  }

  void read_queries() {
    const int64_t padded = rounded_up(task_.count, kLanes);
    memset(results_, 0, padded * pitch_ * sizeof(float));
    for (int64_t query = 0; query < padded; ++query) {
      const int64_t lane = query % kStripe, lanes = lanes_from(query - lane);
      prefetch(query_row<Q>(args_.q, query + kAhead));
      read_words<false>(query_row<Q>(args_.q, query), keys_);
      float* column = queries_ + (query - lane) * pitch_ + lane;
      for (int64_t word = 0; word < words_; ++word) column[word * lanes] = keys_[word];
      top_[query] = -FLT_MAX, total_[query] = 0;  // With a finite top, hidden keys weigh 0 rather than NaN.
      if constexpr (kInt8) {
        query_scales_[query] = args_.scale * row_of<float>(args_.q_scales, task_.batch, task_.head)[position_of(query)];
      }
    }
    for (int64_t query = 0; kInt8 && query < padded; query += kLanes) {
      const int64_t lane = query % kStripe;
      store(offsets_ + query, offset_of(queries_ + (query - lane) * pitch_ + lane, lanes_from(query - lane), words_));
    }
  }

  // Filled up to whole rows of a product with repeats of the last key, which weigh nothing.
  void read_tile() {
    const auto position = [&](int64_t i) { return positions_[least(i, count_ - 1)]; };
    const auto key = [&](int64_t i) { return row_of<Q>(args_.k, task_.batch, position(i), kv_head_); };
    const auto value = [&](int64_t i) { return row_of<T>(args_.v, task_.batch, position(i), kv_head_); };
    for (int64_t i = 0; i < rounded_up(count_, kRows); ++i) {
      prefetch(key(i + kAhead)), prefetch(value(i + kAhead));
      bias_[i] = args_.key_bias.data && i < count_ ? float_at(args_.key_bias, task_.batch, positions_[i]) : 0;
      if constexpr (kInt8) key_scales_[i] = row_of<float>(args_.k_scales, task_.batch, kv_head_)[position(i)];
      read_words<true>(key(i), keys_ + i * pitch_);
      if constexpr (!kPaired) {
        read_words<true>(value(i), values_ + i * pitch_);
      } else if (i % 2) {
        const T *first = value(i - 1), *second = value(i);
        float* to = values_ + i / 2 * pitch_;
        for_columns(width_,
                    [=](auto columns) { columns.write(to, paired(columns.read(first), columns.read(second))); });
      }
    }
    if constexpr (kRounded) round_values(rounded_up(count_, kRows));
  }

  // Pairs of rows become one, and the row after the pairs gets each channel's scale: NaN if a value is not finite.
  void round_values(int64_t keys) const {
    for (float* column = values_; column < values_ + width_; column += kLanes) {
      Vec largest = splat(kSmallestScale), poison = splat(0);
      for (int64_t key = 0; key < keys; ++key) {
        const Vec v = load(column + key * pitch_);
        largest = at_least(at_least(v, splat(0) - v), largest);
        poison = poison + (v - v);
      }
      const Vec gain = splat(kLargestValue) / largest;
      for (int64_t key = 0; key < keys; key += 2) {
        const float* first = column + key * pitch_;
        store(column + key / 2 * pitch_, rounded_pair(load(first), load(first + pitch_), gain));
      }
      store(column + kTileKeys / 2 * pitch_, fma(largest, splat(1 / (kLargestValue * kLargestWeight)), poison));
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
    for (int64_t key = 0; key < keys; key += kKeyRows) {
      float* to = logits_ + key * kWidth;
      const float* bias = bias_ + key;
      const float *key_scales = key_scales_ + key, *query_scales = query_scales_ + first, *offsets = offsets_ + first;
      const auto finish = [=](int row, int n, Vec sum) {
        if constexpr (kInt8) sum = difference_of_integers(sum, load(offsets + n * kLanes)) * splat(key_scales[row]);
        store(to + row * kWidth + n * kLanes,
              fma(sum, kInt8 ? load(query_scales + n * kLanes) : scale, splat(bias[row])));
      };
      multiply<kWordOf<Q>, kKeyRows, N>(keys_ + key * pitch, pitch, 1, queries_ + first * pitch, words_, finish);
    }
    for (int64_t key = keys - 1; key >= 0; --key) {
      const int64_t hidden = key < count_ ? least(positions_[key] - diagonal_ - first, kWidth) : kWidth;
      if (hidden <= 0) break;
      for (int64_t lane = 0; lane < hidden; ++lane) logits_[key * kWidth + lane] = -INFINITY;
    }
    Vec decay[N], gain[N];
    weigh<N>(first, keys, decay, gain);
    const int64_t depth = kPaired || kRounded ? keys / 2 : keys;
    for (int64_t channel = 0; channel < width_; channel += kChannelRows) {
      float* to = results_ + first * pitch + channel * kWidth;
      const float* scales = values_ + kTileKeys / 2 * pitch + channel;
      const auto finish = [=, &decay, &gain](int row, int n, Vec sum) {
        float* result = to + row * kWidth + n * kLanes;
        if constexpr (kRounded) sum = difference_of_integers(sum, splat(0)) * splat(scales[row]) * gain[n];
        store(result, fma(load(result), decay[n], sum));
      };
      multiply<kValueWord, kChannelRows, N>(values_ + channel, 1, pitch, logits_, depth, finish);
    }
  }

  // Turns logits into weights relative to each query's new top, and gives the factor for what was gathered before.
  // Weights that are rounded are relative to the tile's own top, and `gain` makes up the difference.
  template <int N>
  void weigh(int64_t first, int64_t keys, Vec (&decay)[N], Vec (&gain)[N]) {
    const auto at = [logits = logits_](int64_t key, int n) { return logits + (key * N + n) * kLanes; };
    const auto weight = [](Vec logit, Vec top) { return power_of_two((logit - top) * splat(kLog2E)); };
    Vec top[N], total[N] = {};
    for (int n = 0; n < N; ++n) top[n] = kRounded ? splat(-FLT_MAX) : load(top_ + first + n * kLanes);
    for (int64_t key = 0; key < keys; ++key) {
      for (int n = 0; n < N; ++n) top[n] = at_least(load(at(key, n)), top[n]);
    }
    for (int64_t key = 0; key < keys; key += 2) {
#pragma GCC unroll 4
      for (int n = 0; n < N; ++n) {
        const Vec even = weight(load(at(key, n)), top[n]), odd = weight(load(at(key + 1, n)), top[n]);
        total[n] = total[n] + (even + odd);
        if constexpr (kPaired) {
          store(at(key / 2, n), paired(even, odd));
        } else if constexpr (kRounded) {
          store(at(key / 2, n), rounded_pair(even, odd, splat(kLargestWeight)));
        } else {
          store(at(key, n), even), store(at(key + 1, n), odd);
        }
      }
    }
    for (int n = 0; n < N; ++n) {
      const int64_t query = first + n * kLanes;
      const Vec old_top = load(top_ + query), new_top = at_least(top[n], old_top);
      decay[n] = weight(old_top, new_top);
      gain[n] = kRounded ? weight(top[n], new_top) : splat(1);
      store(top_ + query, new_top);
      store(total_ + query, fma(load(total_ + query), decay[n], total[n] * gain[n]));
    }
  }

  void write_results() {
    float *const row = keys_, *const lse = row_of<float>(args_.lse, task_.batch, task_.head);
    for (int64_t query = 0; query < task_.count; ++query) {
      const int64_t lane = query % kStripe, lanes = lanes_from(query - lane);
      const float* column = results_ + (query - lane) * pitch_ + lane;
      const bool keyless = total_[query] == 0;  // Its weights were 0, but 0 times an infinite value is NaN.
      for (int64_t channel = 0; channel < width_; ++channel) row[channel] = keyless ? 0 : column[channel * lanes];
      const Vec total = splat(keyless ? 1 : total_[query]);
      T* out = query_row<T>(args_.out, query);
      prefetch(query_row<T>(args_.out, query + kAhead));
      for_columns(width_, [=](auto columns) { columns.write(out, columns.read(row) / total); });
      if (lse) lse[task_.first + query] = top_[query] + logf(total_[query]);
    }
  }

  const Args& args_;
  const AttentionTask task_;
  const int64_t width_, words_, pitch_, kv_head_;
  // Each stripe of queries and of results is [channel][query], and the logits of one are [key][query].
  float *const queries_, *const results_, *const keys_, *const values_, *const logits_;
  float top_[kTaskQueries], total_[kTaskQueries];
  float query_scales_[kTaskQueries], offsets_[kTaskQueries];  // for int8
  // The last product's rows may run past the tile. What they give is never read.
  float bias_[kTileKeys + kRows] = {}, key_scales_[kTileKeys + kRows] = {};
  int64_t positions_[kTileKeys], count_ = 0, diagonal_ = 0;
};

}  // namespace

void attention(const AttentionArgs& args, AttentionTask task) {
  with_type(args.q.dtype, [&](auto q) { Attention<decltype(q), decltype(q), AttentionArgs>(args, task).run(); });
}

void int8_attention(const Int8AttentionArgs& args, AttentionTask task) {
  with_type(args.v.dtype, [&](auto v) {
    using T = decltype(v);
    if constexpr (kWordOf<T> == Word::single) {
      if (args.rounds_values) return Attention<int8_t, T, Int8AttentionArgs, Word::int16_pair>(args, task).run();
    }
    Attention<int8_t, T, Int8AttentionArgs>(args, task).run();
  });
}

}  // namespace ditfuse::DITFUSE_ISA
