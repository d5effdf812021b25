// The activation functions, for `Floats` or `Several`. NaN stays NaN, and nothing else becomes it.
#pragma once

#include "kernels.h"
#include "simd/vector.h"

namespace NYBBLE_ISA {

// x * sigmoid(gate). `exponential` stops short of infinity, so x needs a floor for the quotient to vanish.
template <typename V>
NYBBLE_INLINE V times_sigmoid(V x, V gate) {
  return max(splat(-100.0f), x) / (splat(1.0f) + exponential(-gate));
}

template <typename V>
NYBBLE_INLINE V sigmoid(V x) {
  return times_sigmoid(V(splat(1.0f)), x);
}

template <typename V>
NYBBLE_INLINE V silu(V x) {
  return times_sigmoid(x, x);
}

template <typename V>
NYBBLE_INLINE V quick_gelu(V x) {
  return times_sigmoid(x, splat(1.702f) * x);
}

// (1 + tanh(u)) / 2 is sigmoid(2u), and here u = sqrt(2 / pi) (x + 0.044715 x^3).
template <typename V>
NYBBLE_INLINE V gelu_tanh(V x) {
  constexpr float kSlope = 1.59576912f;
  return times_sigmoid(x, x * multiply_add(x * x, splat(kSlope * 0.044715f), splat(kSlope)));
}

// x P(X < x) for a standard normal X, which is max(x, 0) - |x| P(X > |x|).
// One minimax polynomial gives the tail's logarithm, and another the power of 2. The error is about 2e-7.
template <typename V>
NYBBLE_INLINE V gelu(V x) {
  const V distance = min(splat(12.0f), max(x, -x));
  const V logarithm = polynomial(distance, 2.38614896e-5f, -6.89340233e-4f, 7.8235003e-3f, -0.0530276595f, -0.45904152f,
                                 -1.15112184f, -1.0f);
  const V rounded = logarithm + splat(kRounder), fraction = logarithm - (rounded - splat(kRounder));
  const V rest = polynomial(fraction, 1.32647274e-3f, 9.67151283e-3f, 0.0555073374f, 0.240222421f, 0.693146978f, 1.0f);
  return multiply_add(-distance * power_of_two(rounded), rest, max(Floats{}, x));
}

template <typename V>
NYBBLE_INLINE V relu2(V x) {
  return max(Floats{}, x) * max(Floats{}, x);
}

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
      return visit([](auto x) { return gelu(x); });
    case Activation::kGeluTanh:
      return visit([](auto x) { return gelu_tanh(x); });
    case Activation::kQuickGelu:
      return visit([](auto x) { return quick_gelu(x); });
    case Activation::kSilu:
      return visit([](auto x) { return silu(x); });
    case Activation::kSigmoid:
      return visit([](auto x) { return sigmoid(x); });
    case Activation::kRelu2:
      return visit([](auto x) { return relu2(x); });
    case Activation::kIdentity:
      return visit([](auto x) { return x; });
  }
}

}  // namespace NYBBLE_ISA
