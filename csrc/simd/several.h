// Several vectors that take each step of a formula together.
//
// In a long formula each step waits for the one before, and a processor cannot look far enough ahead to overlap one
// vector's steps with the next one's. Each lane has the bits that it would have in `Floats`.
#pragma once

#include "simd/vector.h"

namespace NYBBLE_ISA {

template <int kVectors>
struct Several {
  Floats vectors[kVectors];

  Several() = default;
  NYBBLE_INLINE Several(Floats same) {  // Implicit, for a formula's constants.
    NYBBLE_UNROLL for (Floats& vector : vectors) vector = same;
  }

  static NYBBLE_INLINE Several at(const float* from) {
    Several x;
    NYBBLE_UNROLL for (int v = 0; v < kVectors; ++v) x.vectors[v] = load(from + v * kLanes);
    return x;
  }
  friend NYBBLE_INLINE void store(float* to, Several x) {
    NYBBLE_UNROLL for (int v = 0; v < kVectors; ++v) store(to + v * kLanes, x.vectors[v]);
  }

#define NYBBLE_FOR_EACH(result)                                             \
  Several y;                                                                \
  NYBBLE_UNROLL for (int v = 0; v < kVectors; ++v) y.vectors[v] = (result); \
  return y
  friend NYBBLE_INLINE Several operator+(Several a, Several b) { NYBBLE_FOR_EACH(a.vectors[v] + b.vectors[v]); }
  friend NYBBLE_INLINE Several operator-(Several a, Several b) { NYBBLE_FOR_EACH(a.vectors[v] - b.vectors[v]); }
  friend NYBBLE_INLINE Several operator*(Several a, Several b) { NYBBLE_FOR_EACH(a.vectors[v] * b.vectors[v]); }
  friend NYBBLE_INLINE Several operator/(Several a, Several b) { NYBBLE_FOR_EACH(a.vectors[v] / b.vectors[v]); }
  friend NYBBLE_INLINE Several operator-(Several a) { NYBBLE_FOR_EACH(-a.vectors[v]); }
  friend NYBBLE_INLINE Several max(Several a, Several b) { NYBBLE_FOR_EACH(max(a.vectors[v], b.vectors[v])); }
  friend NYBBLE_INLINE Several min(Several a, Several b) { NYBBLE_FOR_EACH(min(a.vectors[v], b.vectors[v])); }
  friend NYBBLE_INLINE Several power_of_two(Several a) { NYBBLE_FOR_EACH(power_of_two(a.vectors[v])); }
  friend NYBBLE_INLINE Several multiply_add(Several a, Several b, Several c) {
    NYBBLE_FOR_EACH(multiply_add(a.vectors[v], b.vectors[v], c.vectors[v]));
  }
#undef NYBBLE_FOR_EACH
};

}  // namespace NYBBLE_ISA
