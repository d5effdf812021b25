// Online softmax (Milakov and Gimelshein, 2018): merges one query's attention to several parts of its context.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "simd/vector.h"

namespace NYBBLE_ISA {

// An unfinished softmax is a row of `width` weighted sums of values, then the largest score and the sum of weights.
struct Softmax {
  float* row;
  int64_t width;
  float& largest() const { return row[width]; }
  float& total() const { return row[width + 1]; }

  void merge(const Softmax& next) const {
    if (next.total() == 0) return;
    if (total() == 0) return static_cast<void>(std::copy_n(next.row, width + 2, row));
    const float top = std::max(largest(), next.largest());
    const float share = std::exp(-std::abs(largest() - next.largest()));
    const float old_share = largest() == top ? 1 : share, new_share = largest() == top ? share : 1;
    for_each_vector(width, [=, own = row, other = next.row](int64_t i, int64_t some) {
      const Floats added = load_some(other + i, some) * splat(new_share);
      store_some(own + i, multiply_add(load_some(own + i, some), splat(old_share), added), some);
    });
    total() = total() * old_share + next.total() * new_share;
    largest() = top;
  }

  // An attention sink (Xiao et al., 2023) is a score with no value. If its weight overflows, the result is rightly 0.
  void add_sink(float score) const { total() += std::exp(score - largest()); }

  void finish(float* result, int64_t size) const {
    for_each_vector(size, [result, sums = row, factor = splat(1 / total())](int64_t i, int64_t some) {
      store_some(result + i, load_some(sums + i, some) * factor, some);
    });
  }
};

}  // namespace NYBBLE_ISA
