// The activation functions, a vector at a time. NaN stays NaN, and nothing else becomes it.
#pragma once

#include "kernels.h"
#include "simd/vector.h"

namespace NYBBLE_ISA {

// x * sigmoid(gate). `exponential` stops short of infinity, so x needs a floor for the quotient to vanish.
NYBBLE_INLINE Floats times_sigmoid(Floats x, Floats gate) {
  return max(splat(-100.0f), x) / (splat(1.0f) + exponential(-gate));
}

NYBBLE_INLINE Floats sigmoid(Floats x) { return times_sigmoid(splat(1.0f), x); }

NYBBLE_INLINE Floats silu(Floats x) { return times_sigmoid(x, x); }

NYBBLE_INLINE Floats quick_gelu(Floats x) { return times_sigmoid(x, splat(1.702f) * x); }

// (1 + tanh(u)) / 2 is sigmoid(2u), and here u = sqrt(2 / pi) (x + 0.044715 x^3).
NYBBLE_INLINE Floats gelu_tanh(Floats x) {
  constexpr float kSlope = 1.59576912f;
  return times_sigmoid(x, x * multiply_add(x * x, splat(kSlope * 0.044715f), splat(kSlope)));
}

// x P(X < x) for a standard normal X, which is max(x, 0) - |x| P(X > |x|).
// The tail is formula 7.1.26 of Abramowitz and Stegun, whose error is under 1e-7.
NYBBLE_INLINE Floats gelu(Floats x) {
  const Floats distance = min(splat(20.0f), max(x, -x));
  const Floats t = splat(1.0f) / multiply_add(distance, splat(0.3275911f * 0.70710678f), splat(1.0f));
  Floats series = splat(1.061405429f / 2);
  for (const float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = multiply_add(series, t, splat(term / 2));
  }
  const Floats tail = series * t * exponential(distance * distance * splat(-0.5f));
  return max(Floats{}, x) - distance * tail;
}

NYBBLE_INLINE Floats relu2(Floats x) { return max(Floats{}, x) * max(Floats{}, x); }

// cap * tanh(x / cap), where tanh(u) is m / (m + 2) for m = e^2u - 1.
NYBBLE_INLINE Floats soft_capped(Floats x, float cap) {
  const Floats m = exponential_minus_one(x * splat(2 / cap));
  return m / (m + splat(2.0f)) * splat(cap);
}

// log(1 + e^x), which is max(x, 0) + log(1 + t) for t = e^-|x|. That logarithm is 2 atanh(z) for z = t / (2 + t),
// and z is at most 1/3, so the Taylor series is short.
NYBBLE_INLINE Floats softplus(Floats x) {
  const Floats t = exponential(min(x, -x)), z = t / (splat(2.0f) + t);
  Floats series = splat(2.0f / 15);
  for (const float power : {13, 11, 9, 7, 5, 3, 1}) series = multiply_add(series, z * z, splat(2 / power));
  return multiply_add(series, z, max(Floats{}, x));
}

// Calls visit with the function that `activation` names.
template <typename Visit>
void with_activation(Activation activation, const Visit& visit) {
  switch (activation) {
    case Activation::kGelu:
      return visit([](Floats x) { return gelu(x); });
    case Activation::kGeluTanh:
      return visit([](Floats x) { return gelu_tanh(x); });
    case Activation::kQuickGelu:
      return visit([](Floats x) { return quick_gelu(x); });
    case Activation::kSilu:
      return visit([](Floats x) { return silu(x); });
    case Activation::kSigmoid:
      return visit([](Floats x) { return sigmoid(x); });
    case Activation::kRelu2:
      return visit([](Floats x) { return relu2(x); });
    case Activation::kIdentity:
      return visit([](Floats x) { return x; });
  }
}

}  // namespace NYBBLE_ISA
