// The attention of a few queries to one segment of the cache: scores, then weights, then weighted sums of values.
//
// Queries and weights are broadcast. Against codes they are rounded to 16 bits, and the sums are exact integers.
// Against floats, each sum runs in order within one lane. Either way a query's bits owe nothing to its neighbours.
#pragma once

#include "attention/kv_cache.h"
#include "attention/online_softmax.h"
#include "elementwise/activations.h"
#include "matmul/strip.h"
#include "simd/vector.h"

namespace NYBBLE_ISA {

// Of a segment's positions, counted from the first of its Runs.
struct Visible {
  int64_t from, to;
};

template <typename T>
class QueryTile {
  using Factor = std::conditional_t<kIsCode<T>, int16_t, float>;
  using Vector = decltype(load(static_cast<const T*>(nullptr)));
  using Lane = std::conditional_t<kIsCode<T>, int32_t, float>;
  static constexpr int kPer = kPerLane<T>, kVectorValues = kLanes * kPer;
  static constexpr int kScoreStride = kSegment + kLanes;  // Padded, or the rows would compete for a few cache sets.

 public:
  // The queries are held in `scratch`, as [lanes of the head, kStripRows], and then a scale for each.
  static int64_t scratch_floats(int64_t size) { return (size / kPer + 1) * kStripRows; }
  QueryTile(float* scratch, int64_t size) : lanes_(scratch), scales_(scratch + size / kPer * kStripRows), size_(size) {}

  void set_query(int64_t row, const float* query, float scale) const {
    if constexpr (kIsCode<T>) {
      const float length = length_of(query, size_);
      scales_[row] = scale * (length / kLargestShort);
      static thread_local Scratch<int16_t> scratch;
      int16_t* const codes = scratch.reserve(round_up(size_, kLanes));
      round_to_shorts(query, size_, kLargestShort / length, codes);
      scatter_pairs(codes, size_, reinterpret_cast<int16_t*>(lanes_ + row), kStripRows);
    } else {
      for (int64_t i = 0; i < size_; ++i) lanes_[i * kStripRows + row] = query[i] * scale;
    }
  }

  // Row r of `results` becomes an unfinished softmax. With kFetches, the cache is taken to be far away in memory:
  // values are asked for while keys are read, and the next keys while values are, so that memory is never idle.
  template <int kRows, bool kFetches>
  void attend(const Runs<T>& runs, const Visible* visible, std::optional<float> soft_cap, Output results) const {
    alignas(kCacheLine) float scores[kRows][kScoreStride];
    float factors[kRows];
    int64_t end = 0;
    for (int r = 0; r < kRows; ++r) end = std::max(end, visible[r].to);
    for (int64_t start = 0; start < end; start += kSpan) {
      score<kRows, kFetches>(runs, start, scores);
    }
    for (int r = 0; r < kRows; ++r) {
      if (soft_cap) cap_scores(scores[r], end, *soft_cap);
      weigh(scores[r], round_up(end, kLanes), visible[r], {results[r], results.width});
      if constexpr (kIsCode<T>) factors[r] = round_weights(scores[r], round_up(end, kLanes), runs.value_scales);
    }
    for (int64_t dimension = 0; dimension < size_; dimension += kSpan) {
      sum_values<kRows, kFetches>(runs, dimension, end, scores, factors, results);
    }
  }

 private:
  // Row r's broadcast lane is at factors[r * stride].
  template <int kRows>
  static NYBBLE_INLINE void step(const float* factors, int stride, const T* left, const T* right,
                                 Vector (&sums)[kRows][kColumns]) {
    const Vector columns[kColumns] = {load(left), load(right)};
    NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
      const Vector factor = splat(read<Lane>(factors + r * stride));
      NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) sums[r][c] = multiply_add(factor, columns[c], sums[r][c]);
    }
  }

  template <int kRows, bool kFetches>
  __attribute__((noinline)) void score(const Runs<T>& runs, int64_t start, float (*scores)[kScoreStride]) const {
    const T* const* keys = runs.keys + start / kLanes;
    const T* const* values = runs.values + start / kLanes;
    const T *left = keys[0], *right = keys[1];
    const int64_t stride = runs.key_stride;
    Vector sums[kRows][kColumns] = {};
    for (int64_t k = 0, steps = size_ / kPer; k < steps; ++k) {
      NYBBLE_UNROLL for (int c = 0; c < (kFetches ? kColumns : 0); ++c) { prefetch_far(values[c] + k * kVectorValues); }
      step(lanes_ + k * kStripRows, 1, left + k * stride, right + k * stride, sums);
    }
    NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
      NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
        const int64_t at = start + c * kLanes;
        if constexpr (kIsCode<T>) {
          store(scores[r] + at, to_floats(sums[r][c]) * splat(scales_[r]) * load(runs.key_scales + at));
        } else {
          store(scores[r] + at, sums[r][c]);
        }
      }
    }
  }

  __attribute__((noinline)) static void cap_scores(float* scores, int64_t count, float cap) {
    for (int64_t i = 0; i < count; i += kLanes) store(scores + i, soft_capped(load(scores + i), cap));
  }

  // Turns `count` scores into weights, which are zero where they are not visible.
  static void weigh(float* scores, int64_t count, Visible visible, Softmax result) {
    std::fill(scores, scores + std::clamp<int64_t>(visible.from, 0, count), -INFINITY);
    std::fill(scores + std::clamp<int64_t>(visible.to, 0, count), scores + count, -INFINITY);
    Floats largest = splat(-3e38f), total = {};  // Finite, so that a wholly hidden segment weighs 0 and not NaN.
    for (int64_t i = 0; i < count; i += kLanes) largest = max(largest, load(scores + i));
    result.largest() = max_of(largest);
    largest = splat(result.largest());
    for (int64_t i = 0; i < count; i += kLanes) {
      const Floats weights = exponential(load(scores + i) - largest);
      store(scores + i, weights);
      total += weights;
    }
    result.total() = sum_of(total);
  }

  // Folds the values' scales into the weights, and replaces those with the finest codes whose sums cannot overflow.
  // Returns the codes' scale.
  static float round_weights(float* weights, int64_t count, const float* value_scales) {
    constexpr float kLargestTotal = INT32_MAX / kLargestValueCode<T> - kSegment;
    Floats largest = splat(1e-33f), total = {};
    for (int64_t i = 0; i < count; i += kLanes) {
      const Floats scaled = load(weights + i) * load(value_scales + i);
      store(weights + i, scaled);
      largest = max(largest, scaled);
      total += scaled;
    }
    const float scale = std::max(max_of(largest) / kLargestShort, sum_of(total) / kLargestTotal);
    round_to_shorts(weights, count, 1 / scale, reinterpret_cast<Factor*>(weights));
    return scale;
  }

  template <int kRows, bool kFetches>
  __attribute__((noinline)) void sum_values(const Runs<T>& runs, int64_t dimension, int64_t end,
                                            const float (*weights)[kScoreStride], const float* factors,
                                            Output results) const {
    const int64_t stride = runs.value_stride, to_right = dimension + kLanes < size_ ? kVectorValues : 0;
    Vector sums[kRows][kColumns] = {};
    const T* left = nullptr;
    for (uint64_t k = 0, steps = divide_up(end, kPer); k < steps; ++k) {
      left = k % (kLanes / kPer) == 0 ? runs.values[k / (kLanes / kPer)] + dimension * kPer : left + stride;
      NYBBLE_UNROLL for (int c = 0; c < (kFetches ? kColumns : 0); ++c) {
        const T* part = runs.next_keys[k / (kLanes / kPer)] + dimension * kLanes;
        prefetch_far(part + (k % (kLanes / kPer) * kColumns + c) * kVectorValues);
      }
      step(weights[0] + k, kScoreStride, left, left + to_right, sums);
    }
    NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
      NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
        if constexpr (kIsCode<T>) {
          store(results[r] + dimension + c * kLanes, to_floats(sums[r][c]) * splat(factors[r]));
        } else {
          store(results[r] + dimension + c * kLanes, sums[r][c]);
        }
      }
    }
  }

  float *const lanes_, *const scales_;
  const int64_t size_;
};

}  // namespace NYBBLE_ISA
