// Turns one head by a row of `compute_rotation`.
#pragma once

#include "vector.h"

namespace NYBBLE_ISA {

// Dimension i turns together with dimension i + half. Calls write(dimension, value) for each.
template <typename Write>
NYBBLE_INLINE void rotate(const float* head, const float* rotation, int64_t half, const Write& write) {
  for (int64_t i = 0; i < half; ++i) write(i, head[i] * rotation[i] - head[half + i] * rotation[half + i]);
  for (int64_t i = 0; i < half; ++i) write(half + i, head[half + i] * rotation[i] + head[i] * rotation[half + i]);
}

}  // namespace NYBBLE_ISA
