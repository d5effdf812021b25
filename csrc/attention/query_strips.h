// FlashAttention (Dao et al., 2022): tiled attention with an online softmax, for MLA, where many queries share their
// keys and values.
//
// A vector's lanes are *queries*, so queries, scores and results are all held transposed, kSpan queries to a strip.
// Then a softmax needs no horizontal sums, and neither keys nor heads are padded. Lanes never mix, so a query's result
// does not depend on the queries beside it.
#pragma once

#include "attention/online_softmax.h"
#include "matmul/strip.h"
#include "runtime/scratch.h"
#include "simd/vector.h"

namespace NYBBLE_ISA {

constexpr int kKeyBlock = 96;  // The most keys that are attended to at once.

// Works in its thread's own memory, so a thread has one at a time.
class QueryStrips {
 public:
  QueryStrips(int64_t queries, int64_t key_size, int64_t value_size)
      : queries_(queries),
        key_size_(key_size),
        value_size_(value_size),
        strip_floats_((key_size + value_size + 2) * kSpan) {
    static thread_local Scratch<float> scratch;
    const int64_t floats = divide_up(queries, kSpan) * strip_floats_;
    const auto parts = scratch.reserve_parts({kKeyBlock * kSpan, floats});
    scores_ = parts[0];
    strips_ = parts[1];
    std::fill_n(strips_, floats, 0.0f);
    // Finite, so that scores of minus infinity weigh 0 and not NaN.
    for (int64_t first = 0; first < queries; first += kSpan) std::fill_n(lane(first).largest, kSpan, -3e38f);
  }

  // Returns write(dimension, value), which sets a query from dimension `offset` on.
  auto writer(int64_t query, float scale, int64_t offset = 0) const {
    return [scale, to = lane(query).query + offset * kSpan](int64_t i, float value) { to[i * kSpan] = value * scale; };
  }

  // Sets the first `size` dimensions of every query, from row_of(query).
  template <typename RowOf>
  void set_queries(int64_t size, float scale, const RowOf& row_of) const {
    for_each_run(size, [&](int64_t query, int64_t begin, int64_t end) {
      const float* row = row_of(query);
      const auto write = writer(query, scale);
      for (int64_t i = begin; i < end; ++i) write(i, row[i]);
    });
  }

  // A query sees the first visible(query) rows of the block: at least as many as the query before it.
  template <typename Visible>
  void attend(Input keys, Input values, const Visible& visible) const {
    for (int64_t first = 0; first < queries_; first += kSpan) {
      const int64_t lanes = std::min<int64_t>(kSpan, queries_ - first), count = visible(first + lanes - 1);
      if (count == 0) continue;
      const Lane strip = lane(first);
      with_constant<kColumns>(divide_up(lanes, kLanes), [&](auto vectors) {
        multiply_strip<vectors()>(count, keys, dense_strip(strip.query), false, {scores_, kSpan, kSpan});
        for (int64_t q = 0; q < lanes && visible(first + q) < count; ++q) {
          for (int64_t key = visible(first + q); key < count; ++key) scores_[key * kSpan + q] = -INFINITY;
        }
        weigh<vectors()>(count, strip);
        multiply_strip<vectors()>(value_size_, Transposed{values.data, count, values.stride}, dense_strip(scores_),
                                  true, {strip.sums, kSpan, kSpan});
      });
    }
  }

  void finish(int64_t query, float* result) const {
    const Lane from = lane(query);
    const float factor = 1 / *from.total;
    for (int64_t i = 0; i < value_size_; ++i) result[i] = from.sums[i * kSpan] * factor;
  }

  // For queries whose other keys are attended to elsewhere: writes each one's unfinished softmax to result_of(query).
  template <typename ResultOf>
  void hand_over(const ResultOf& result_of) const {
    for_each_run(value_size_, [&](int64_t query, int64_t begin, int64_t end) {
      const Lane from = lane(query);
      const Softmax result = result_of(query);
      for (int64_t i = begin; i < end; ++i) result.row[i] = from.sums[i * kSpan];
      result.largest() = *from.largest;
      result.total() = *from.total;
    });
  }

 private:
  // One query's column of its strip. The first column's addresses are the strip's.
  struct Lane {
    float *query, *sums;     // [size, kSpan]: the scaled query, and the weighted sum of values.
    float *largest, *total;  // The largest score so far, and the sum of weights.
  };

  Lane lane(int64_t query) const {
    float* const start = strips_ + query / kSpan * strip_floats_ + query % kSpan;
    float* const largest = start + (key_size_ + value_size_) * kSpan;
    return {start, start + key_size_ * kSpan, largest, largest + kSpan};
  }

  // Calls visit(query, begin, end) for runs of dimensions: short enough to transpose within the first-level cache.
  template <typename Visit>
  void for_each_run(int64_t size, const Visit& visit) const {
    constexpr int kRun = 128;
    for (int64_t begin = 0; begin < size; begin += kRun) {
      for (int64_t query = 0; query < queries_; ++query) visit(query, begin, std::min(begin + kRun, size));
    }
  }

  // Turns a block's scores into weights, and shrinks what came before to match a new largest score.
  template <int kVectors>
  void weigh(int64_t count, Lane strip) const {
    const auto each = [](float* matrix, int64_t rows, const auto& visit) __attribute__((always_inline)) {
      for (int64_t row = 0; row < rows; ++row) {
        NYBBLE_UNROLL for (int c = 0; c < kVectors; ++c) visit(matrix + row * kSpan + c * kLanes, c);
      }
    };
    Floats largest[kVectors], totals[kVectors] = {}, shrink[kVectors];
    each(strip.largest, 1, [&](const float* at, int c) { largest[c] = load(at); });
    each(scores_, count, [&](const float* at, int c) { largest[c] = max(largest[c], load(at)); });
    each(scores_, count, [&](float* at, int c) {
      const Floats weights = exponential(load(at) - largest[c]);
      store(at, weights);
      totals[c] += weights;
    });
    each(strip.largest, 1, [&](float* at, int c) {
      shrink[c] = exponential(load(at) - largest[c]);
      store(at, largest[c]);
    });
    each(strip.total, 1, [&](float* at, int c) { store(at, multiply_add(load(at), shrink[c], totals[c])); });
    each(strip.sums, value_size_, [&](float* at, int c) { store(at, load(at) * shrink[c]); });
  }

  const int64_t queries_, key_size_, value_size_, strip_floats_;
  float *scores_, *strips_;
};

}  // namespace NYBBLE_ISA
