// Sums and maxima of several rows, four at a time, which share the shuffles that reach across lanes.
// Each function writes a number for each row, and then some up to a multiple of four.
#pragma once

#include "simd/vector.h"

namespace NYBBLE_ISA {

constexpr auto kSum = [](Floats a, Floats b) { return a + b; };
constexpr auto kMaximum = [](Floats a, Floats b) { return max(a, b); };

// A row is one vector. They too go on to a multiple of four.
template <typename Combine>
NYBBLE_INLINE void fold_vectors(const Floats* rows, int64_t count, const Combine& combine, float* results) {
  for (int64_t first = 0; first < count; first += 4) {
    const Four four = fold_each(rows + first, combine);
    std::memcpy(results + first, &four, sizeof four);
  }
}

// rows[r] points to `size` floats. Each lane begins at `start`, and becomes step(lane, values).
template <typename Pointers, typename Step, typename Combine>
NYBBLE_INLINE void fold_rows(const Pointers& rows, int64_t count, int64_t size, float start, const Step& step,
                             const Combine& combine, float* results) {
  for (int64_t first = 0; first < count; first += 4) {
    const float* from[4];
    Floats lanes[4];
    NYBBLE_UNROLL for (int r = 0; r < 4; ++r) from[r] = rows[std::min(first + r, count - 1)], lanes[r] = splat(start);
    for_each_vector(size, [&](int64_t i, int64_t some) __attribute__((always_inline)) {
      NYBBLE_UNROLL for (int r = 0; r < 4; ++r) lanes[r] = step(lanes[r], load_some(from[r] + i, some));
    });
    fold_vectors(lanes, 4, combine, results + first);
  }
}

// Both measures stay above zero, and are not finite if any value is not.
template <typename Pointers>
void squared_lengths(const Pointers& rows, int64_t count, int64_t size, float* results) {
  fold_rows(rows, count, size, 1e-30f, [](Floats sums, Floats x) { return multiply_add(x, x, sums); }, kSum, results);
}

template <typename Pointers>
void largest_magnitudes(const Pointers& rows, int64_t count, int64_t size, float* results) {
  const auto larger = [](Floats a, Floats b) { return larger_magnitude(a, b); };
  fold_rows(rows, count, size, 1e-30f, larger, larger, results);
}

}  // namespace NYBBLE_ISA
