// RoPE for one head, by a row of `compute_cos_sin`.
#pragma once

#include "simd/vector.h"

namespace NYBBLE_ISA {

// Dimension i is rotated together with dimension i + half. Calls write(dimension, value) for each.
// With `neighbours`, the pair is read from 2i and 2i + 1 instead. Scores do not change, if queries and keys are alike.
template <typename Write>
NYBBLE_INLINE void apply_rope(const float* head, const float* cos_sin, int64_t half, const Write& write,
                              bool neighbours = false) {
  const int64_t step = neighbours ? 2 : 1;
  const float *partner = head + (neighbours ? 1 : half), *cos = cos_sin, *sin = cos_sin + half;
  for (int64_t i = 0; i < half; ++i) write(i, head[i * step] * cos[i] - partner[i * step] * sin[i]);
  for (int64_t i = 0; i < half; ++i) write(half + i, partner[i * step] * cos[i] + head[i * step] * sin[i]);
}

// The same into a row, a vector at a time. A last vector that would be short overlaps the one before instead.
NYBBLE_INLINE void rotate(const float* head, const float* cos_sin, int64_t half, float* y) {
  if (half < kLanes) return apply_rope(head, cos_sin, half, [=](int64_t i, float value) { y[i] = value; });
  for (int64_t start = 0; start < half; start += kLanes) {
    const int64_t i = std::min(start, half - kLanes);
    const Floats own = load(head + i), partner = load(head + half + i);
    const Floats cos = load(cos_sin + i), sin = load(cos_sin + half + i);
    store(y + i, own * cos - partner * sin);
    store(y + half + i, partner * cos + own * sin);
  }
}

}  // namespace NYBBLE_ISA
