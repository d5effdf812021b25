// The attention of a few queries to one segment of keys: scores, then weights, then weighted sums of values.
//
// Queries and weights are broadcast. Against codes they are rounded to 16 bits, and the sums are exact integers.
// Against floats, each sum runs in order within one lane. Either way a query's bits owe nothing to its neighbours.
#pragma once

#include "attention/kv_cache.h"
#include "attention/online_softmax.h"
#include "attention/prefetcher.h"
#include "attention/row_folds.h"
#include "matmul/strip.h"
#include "simd/several.h"
#include "simd/vector.h"

namespace NYBBLE_ISA {

// Of a segment's positions, counted from the first of its Runs.
struct Visible {
  int64_t from, to;
};

// Up to kStripRows queries. It is a view of `scratch`, where they lie.
template <typename T>
class QueryTile {
  using Factor = std::conditional_t<kIsCode<T>, int16_t, float>;
  using Vector = decltype(load(static_cast<const T*>(nullptr)));
  using Lane = std::conditional_t<kIsCode<T>, int32_t, float>;
  static constexpr int kFoldedRows = round_up(kStripRows, 4);
  static constexpr int kExponentialWork = 6;  // One weight takes about as long as so many elements of the keys.
  static constexpr int kPer = kPerLane<T>, kVectorValues = kLanes * kPer;

 public:
  // kLanes of what is broadcast, for each row: dimensions of the queries, or positions of the weights.
  using Factors = Factor[kStripRows][kLanes];

  // The weights of positions [begin, end), which are all that any of the rows sees.
  struct alignas(kCacheLine) Weights {
    Factors factors[kSegment / kLanes];
    float scales[kStripRows];
    int64_t begin, end;
  };

  static int64_t scratch_floats(int64_t size) { return query_floats(size) + kLanes * divide_up(kStripRows, kLanes); }
  QueryTile(float* scratch, int64_t rows, int64_t size)
      : queries_(reinterpret_cast<Factors*>(scratch)),
        scales_(scratch + query_floats(size)),
        rows_(rows),
        size_(size) {}

  // The work that a Prefetcher is told of during both halves, in elements of keys and values that are read.
  static int64_t work(int64_t positions, int64_t size) {
    return positions * (2 * round_up(size, kLanes) + kStripRows * kExponentialWork);
  }

  // queries[r] points to row r's.
  template <typename Pointers>
  void set_queries(const Pointers& queries, float scale) const {
    float factors[kStripRows];
    std::fill_n(factors, kStripRows, scale);
    if constexpr (kIsCode<T>) {
      float squares[kFoldedRows];
      squared_lengths(queries, rows_, size_, squares);
      for (int64_t r = 0; r < rows_; ++r) {
        const float step = std::sqrt(squares[r]) * (1 / kLargestShort);
        scales_[r] = scale * step, factors[r] = 1 / step;
      }
    }
    for (int64_t r = 0; r < rows_; ++r) {
      const float* const query = queries[r];
      const Floats factor = splat(factors[r]);
      for_each_vector(size_, [=, to = queries_](uint64_t i, int64_t some) {
        set(to[i / kLanes][r], load_some(query + i, some) * factor);
      });
    }
  }

  // The first half. adjust(row, scores, begin, end) may change a row's scores, in whole vectors. Row r of `results`
  // gets the largest score and the sum of weights of an unfinished softmax.
  template <typename Adjust>
  void weigh(const Runs<T>& runs, const Visible* visible, const Adjust& adjust, Prefetcher& prefetcher,
             Weights& weights, Output results) const {
    int64_t begin = kSegment, end = 0;
    for (int64_t r = 0; r < rows_; ++r) begin = std::min(begin, visible[r].from), end = std::max(end, visible[r].to);
    weights.end = end;
    weights.begin = begin = std::max<int64_t>(begin, 0) / kSpan * kSpan;
    end = std::max(begin, round_up(end, kSpan));
    alignas(kCacheLine) Scores scores;
    with_constant<kStripRows>(rows_, [&](auto rows) { score<rows()>(runs, begin, end, prefetcher, scores); });
    for (int64_t r = 0; r < rows_; ++r) {
      adjust(r, scores[r], begin, end);
      std::fill(scores[r] + begin, scores[r] + std::clamp(visible[r].from, begin, end), -INFINITY);
      for (int64_t i = std::max(visible[r].to, begin); i < end; i += kLanes) store(scores[r] + i, splat(-INFINITY));
    }
    softmax(scores, begin, end, runs.value_scales, prefetcher, weights, results);
  }

  // The second half, which completes each row of `results` as an unfinished softmax.
  void sum_values(const Runs<T>& runs, const Weights& weights, Prefetcher& prefetcher, Output results) const {
    with_constant<kStripRows>(rows_, [&](auto rows) {
      for (int64_t dimension = 0; dimension < size_; dimension += kSpan) {
        with_constant<kColumns>(size_ - dimension > kLanes ? kColumns : 1, [&](auto vectors) {
          sum_strip<decltype(rows)::value, vectors()>(runs, weights, dimension, prefetcher, results);
        });
      }
    });
  }

 private:
  static constexpr int kScoreStride = kSegment + kLanes;  // Padded, or the rows would compete for a few cache sets.
  using Scores = float[kStripRows][kScoreStride];

  static int64_t query_floats(int64_t size) { return divide_up(size, kLanes) * sizeof(Factors) / sizeof(float); }
  static NYBBLE_INLINE void set(float* to, Floats values) { store(to, values); }
  static NYBBLE_INLINE void set(int16_t* to, Floats values) { store_as_shorts(to, round_to_ints(values)); }

  // Adds the products along `depth` of the summed axis, which is at most kLanes. Codes go on to kLanes, since there the
  // factors are zero. Floats cannot, since zero times what lies there may be NaN.
  template <int kRows, int kVectors>
  static NYBBLE_INLINE void add_products(const Factors& factors, int64_t depth, const T* left, const T* right,
                                         int64_t stride, Vector (&sums)[kRows][kVectors]) {
    const Factor* at = factors[0];
    const auto step = [&]() __attribute__((always_inline)) {
      const Vector columns[kColumns] = {load(left), load(right)};
      NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
        const Vector factor = splat(read<Lane>(at + r * kLanes));
        NYBBLE_UNROLL for (int c = 0; c < kVectors; ++c) sums[r][c] = multiply_add(factor, columns[c], sums[r][c]);
      }
      at += kPer, left += stride, right += stride;
    };
    if constexpr (kIsCode<T>) {
      NYBBLE_UNROLL for (int k = 0; k < kLanes; k += kPer) step();
    } else {
      for (const Factor* const end = at + std::min<int64_t>(depth, kLanes); at < end;) step();
    }
  }

  template <int kRows>
  NYBBLE_OUTLINE void score(const Runs<T>& runs, int64_t begin, int64_t end, Prefetcher& prefetcher,
                            Scores& scores) const {
    const int64_t stride = runs.key_stride, size = size_;
    for (int64_t start = begin; start < end; start += kSpan) {
      const T *left = runs.keys[start / kLanes], *right = runs.keys[start / kLanes + 1];
      const Factors* factors = queries_;
      Vector sums[kRows][kColumns] = {};
      for (int64_t depth = size, at = 0; depth > 0; depth -= kLanes, at += kLanes / kPer * stride) {
        prefetcher.advance(kLanes * kSpan);
        add_products(*factors++, depth, left + at, right + at, stride, sums);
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
  }

  // Each step goes through all rows, so that none waits for its own sums across lanes.
  NYBBLE_INLINE void softmax(Scores& scores, int64_t begin, int64_t end, const float* value_scales,
                             Prefetcher& prefetcher, Weights& weights, Output results) const {
    float top[kFoldedRows], total[kFoldedRows], scaled_top[kFoldedRows], scaled_total[kFoldedRows], factors[kStripRows];
    // It starts finite, so that a wholly hidden segment weighs 0 and not NaN.
    fold_rows(Input{scores[0] + begin, end - begin, kScoreStride}, rows_, end - begin, -3e38f, kMaximum, kMaximum, top);
    Floats totals[kFoldedRows], scaled_tops[kFoldedRows], scaled_totals[kFoldedRows];
    for (int64_t r = 0; r < round_up(rows_, 4); ++r) {
      const Sums sums = r < rows_ ? exponentiate(scores[r], begin, end, top[r], value_scales, prefetcher) : Sums{};
      totals[r] = sums.total, scaled_tops[r] = sums.scaled_top, scaled_totals[r] = sums.scaled_total;
    }
    fold_vectors(totals, rows_, kSum, total);
    fold_vectors(scaled_tops, rows_, kMaximum, scaled_top);
    fold_vectors(scaled_totals, rows_, kSum, scaled_total);
    for (int64_t r = 0; r < rows_; ++r) {
      const Softmax result{results[r], results.width};
      result.largest() = top[r], result.total() = total[r];
      // The weights get the finest codes whose sums cannot overflow.
      constexpr float kLargestTotal = INT32_MAX / kLargestValueCode<T> - kSegment;
      weights.scales[r] = std::max(scaled_top[r] * (1 / kLargestShort), scaled_total[r] * (1 / kLargestTotal));
      factors[r] = kIsCode<T> ? 1 / weights.scales[r] : 1;
    }
    for (int64_t r = 0; r < rows_; ++r) {
      const Floats factor = splat(factors[r]);
      Factors* to = weights.factors + begin / kLanes;
      for (const float* from = scores[r] + begin; from < scores[r] + end; from += kSpan, to += kColumns) {
        NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) set(to[c][r], load(from + c * kLanes) * factor);
      }
    }
  }

  // Of a row's weights, and of the same times the values' scales.
  struct Sums {
    Floats total, scaled_total, scaled_top;
  };

  // Turns scores into weights. Against codes, it folds in the values' scales.
  static NYBBLE_INLINE Sums exponentiate(float* scores, int64_t begin, int64_t end, float largest,
                                         const float* value_scales, Prefetcher& prefetcher) {
    const Floats top = splat(largest);
    Floats total = {}, scaled_total = {}, scaled_top = splat(1e-33f);
    const auto take = [&](int64_t at, auto vectors) __attribute__((always_inline)) {
      constexpr int kVectors = vectors();
      prefetcher.advance(kVectors * kLanes * kExponentialWork);
      const Several<kVectors> below = Several<kVectors>::at(scores + at) - top;
      const Several<kVectors> some = kIsCode<T> ? rough_exponential(below) : exponential(below);
      NYBBLE_UNROLL for (int v = 0; v < kVectors; ++v) {
        Floats weights = some.vectors[v];
        total += weights;
        if constexpr (kIsCode<T>) {
          weights *= load(value_scales + at + v * kLanes);
          scaled_total += weights;
          scaled_top = max(scaled_top, weights);
        }
        store(scores + at + v * kLanes, weights);
      }
    };
    for (; begin + 2 * kSpan <= end; begin += 2 * kSpan) take(begin, constant<2 * kColumns>);
    if (begin < end) take(begin, constant<kColumns>);
    return {total, scaled_total, scaled_top};
  }

  // e^x for x <= 0, to 3 parts in a million, which is finer than a weight's code. It is exactly 0 from -88 down.
  template <typename V>
  static NYBBLE_INLINE V rough_exponential(V x) {
    const Floats log2_e = splat(1.44269504f);
    x = max(splat(-88.0f), x);
    const V rounded = multiply_add(x, log2_e, splat(kRounder));
    const V fraction = multiply_add(x, log2_e, splat(kRounder) - rounded);
    return polynomial(fraction, 0.00958285342f, 0.0559064268f, 0.240240986f, 0.693124193f, 1.0f) *
           power_of_two(rounded);
  }

  template <int kRows, int kVectors>
  NYBBLE_OUTLINE static void sum_strip(const Runs<T>& runs, const Weights& weights, int64_t dimension,
                                       Prefetcher& prefetcher, Output results) {
    const int64_t stride = runs.value_stride;
    Vector sums[kRows][kVectors] = {};
    for (int64_t run = weights.begin / kLanes, depth = weights.end - weights.begin; depth > 0; ++run, depth -= kLanes) {
      prefetcher.advance(kLanes * kVectors * kLanes);
      const T* left = runs.values[run] + dimension * kPer;
      add_products(weights.factors[run], depth, left, left + (kVectors - 1) * kVectorValues, stride, sums);
    }
    NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
      NYBBLE_UNROLL for (int c = 0; c < kVectors; ++c) {
        if constexpr (kIsCode<T>) {
          store(results[r] + dimension + c * kLanes, to_floats(sums[r][c]) * splat(weights.scales[r]));
        } else {
          store(results[r] + dimension + c * kLanes, sums[r][c]);
        }
      }
    }
  }

  Factors* const queries_;
  float* const scales_;
  const int64_t rows_, size_;
};

}  // namespace NYBBLE_ISA
