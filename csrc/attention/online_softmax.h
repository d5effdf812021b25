// Online softmax (Milakov and Gimelshein, 2018): merges one query's attention to several parts of its context.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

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
    const float old_share = std::exp(largest() - top), new_share = std::exp(next.largest() - top);
    for (int64_t i = 0; i < width; ++i) row[i] = row[i] * old_share + next.row[i] * new_share;
    total() = total() * old_share + next.total() * new_share;
    largest() = top;
  }

  // An attention sink (Xiao et al., 2023) is a score with no value. If its weight overflows, the result is rightly 0.
  void add_sink(float score) const { total() += std::exp(score - largest()); }

  void finish(float* result, int64_t size) const {
    const float factor = 1 / total();
    for (int64_t i = 0; i < size; ++i) result[i] = row[i] * factor;
  }
};

}  // namespace NYBBLE_ISA
