// The SIMD layer that lets each kernel be written once for every instruction set.
//
// `Floats` and `Ints` hold kLanes 32-bit values; `Floats` takes the arithmetic operators and `Ints` the bitwise ones.
// max and min return their second argument if either is NaN. multiply_byte_pairs and multiply_short_pairs multiply
// neighbouring elements and add each pair into one element of twice the width. load_fp8 gives two vectors of E4M3
// values divided by 256, as matmul/fp8_matmul.cpp explains. `Four` is four floats, which can be indexed. to_int and
// round_to_ints give some integer for any value, NaN too, where a cast would be undefined. Loading integers gives two
// 16-bit ones in each lane, and multiply_add of `Ints` adds the products of such pairs to 32-bit sums.
// where_at_most(a, b, values) has `values` in the lanes where a <= b, and zeros in the others. widen_bytes gives each
// lane one signed byte. look_up indexes 16 floats by the lowest four bits of each lane. look_up_bytes indexes 16 bytes,
// as repeat_bytes has loaded them, by bytes below 16. interleave_bytes alternates the first or the last 8 of each 16
// bytes of two vectors. multiply_q15 multiplies 16-bit fractions, and rounds. keep_order has results computed in the
// order written, where GCC would otherwise run out of registers.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "elements.h"

#define NYBBLE_INLINE inline __attribute__((always_inline))
#define NYBBLE_OUTLINE __attribute__((noinline))  // For a microkernel that needs all the registers to itself.
// Arrays of vectors stay in registers only if every loop over them is unrolled.
#ifndef __SANITIZE_ADDRESS__
#define NYBBLE_UNROLL _Pragma("GCC unroll 32")
#else
#define NYBBLE_UNROLL  // With a check at each access, they would take too long to compile.
#endif

#if defined(__aarch64__)
#include "vector_neon.h"
#elif defined(__AVX512F__)
#include "vector_avx512.h"
#else
#include "vector_avx2.h"
#endif

namespace NYBBLE_ISA {

constexpr int kVectorBytes = 4 * kLanes;
constexpr int kCacheLine = 64;
constexpr int kColumns = 2;  // The vectors of sums in each row of a tile, which share one broadcast.

constexpr int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }
constexpr int64_t round_up(int64_t count, int64_t size) { return divide_up(count, size) * size; }

template <typename T>
NYBBLE_INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// Into the second-level cache, which can have more requests in flight than the first.
NYBBLE_INLINE void prefetch_far(const void* address) { __builtin_prefetch(address, 0, 2); }

// Loads up to kLanes elements, and fills the other lanes with zeros.
template <typename T>
NYBBLE_INLINE Floats load_some(const T* from, int64_t count) {
  if (__builtin_expect(count >= kLanes, true)) return load(from);
  T padded[kLanes] = {};
  std::memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

NYBBLE_INLINE void store_some(float* to, Floats values, int64_t count) {
  if (__builtin_expect(count >= kLanes, true)) return store(to, values);
  std::memcpy(to, &values, count * sizeof(float));
}

// Calls visit(start, elements) for each vector of a row. For all but a short last one, the compiler knows the second.
template <typename Visit>
NYBBLE_INLINE void for_each_vector(int64_t count, const Visit& visit) {
  int64_t start = 0;
  for (; start + kLanes <= count; start += kLanes) visit(start, kLanes);
  if (__builtin_expect(start < count, false)) visit(start, count - start);
}

template <typename T>
NYBBLE_INLINE void widen(const T* from, int64_t count, float* to) {
  for (; count >= kLanes; count -= kLanes, from += kLanes, to += kLanes) store(to, load(from));
  if (count > 0) store_some(to, load_some(from, count), count);
}

NYBBLE_INLINE void narrow(float value, float* to) { *to = value; }

template <typename T>
constexpr float kLargest = std::is_same_v<T, Float16> ? 65504.0f : 3.38e38f;

// Past float16's range, a NaN fails the request. Saturating would give a wrong answer in silence.
NYBBLE_INLINE void narrow(float value, Float16* to) {
  *to = to_float16(std::abs(value) <= kLargest<Float16> ? value : NAN);
}

NYBBLE_INLINE void narrow(float value, BFloat16* to) {
  const auto bits = read<uint32_t>(&value);
  to->bits = std::isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// The larger of a magnitude and that of `values`. They are compared as integers, where NaN is the largest.
NYBBLE_INLINE Floats larger_magnitude(Floats magnitudes, Floats values) {
  return (Floats)max((Ints)magnitudes, (Ints)values & splat(INT32_MAX));
}

// Combines all lanes into one, in a fixed order.
template <typename Combine>
NYBBLE_INLINE float fold(Floats values, const Combine& combine) {
  values = combine(values, shuffle_fours<0b01001110>(values, values));
  values = combine(values, shuffle_fours<0b10110001>(values, values));
  return fold_to_four(values, combine)[0];
}

NYBBLE_INLINE float sum_of(Floats values) {
  return fold(values, [](Floats a, Floats b) { return a + b; });
}

NYBBLE_INLINE float max_of(Floats values) {
  return fold(values, [](Floats a, Floats b) { return max(a, b); });
}

NYBBLE_INLINE float sum_of_squares(const float* x, int64_t count) {
  Floats even = {}, odd = {};  // One chain of sums would wait on itself.
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats values = load_some(x + i, count - i);
    even = std::exchange(odd, multiply_add(values, values, even));
  }
  return sum_of(even + odd);
}

// Folds each of four vectors, for little more than the price of one.
template <typename Combine>
NYBBLE_INLINE Four fold_each(const Floats* four, const Combine& combine) {
  const auto pairs = [&](Floats a, Floats b) {
    return combine(shuffle_fours<0b10001000>(a, b), shuffle_fours<0b11011101>(a, b));
  };
  return fold_to_four(pairs(pairs(four[0], four[1]), pairs(four[2], four[3])), combine);
}

NYBBLE_INLINE Four sums_of(const Floats (&four)[4]) {
  return fold_each(four, [](Floats a, Floats b) { return a + b; });
}

// By Horner's rule, from the highest power down. V is Floats, or Several.
template <typename V, typename... Coefficients>
NYBBLE_INLINE V polynomial(V x, float highest, Coefficients... others) {
  V sum = splat(highest);
  ((sum = multiply_add(sum, x, splat(others))), ...);
  return sum;
}

// Adding this rounds to an integer, and leaves that in the lowest bits as a float's exponent would have it.
constexpr float kRounder = 0x1.8p23f + 127;

// 2^n for n + kRounder, or 0 if n is -127.
NYBBLE_INLINE Floats power_of_two(Floats rounded) { return (Floats)shift_left((Ints)rounded, 23); }

// e^x = 2^n e^r = power * (1 + r * series), with a Taylor series for the small remainder r.
template <typename V>
NYBBLE_INLINE auto exponential_parts(V x) {
  x = min(splat(88.0f), max(splat(-88.0f), x));
  const V rounded = multiply_add(x, splat(1.44269504f), splat(kRounder)), n = rounded - splat(kRounder);
  // ln 2 comes in two parts, so that the first product is exact.
  const V r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
  const V series = polynomial(r, 1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f);
  struct Parts {
    V power, r, series;
  };
  return Parts{power_of_two(rounded), r, series};
}

// Exactly 0 from -88 down. NaN stays NaN.
template <typename V>
NYBBLE_INLINE V exponential(V x) {
  const auto [power, r, series] = exponential_parts(x);
  return multiply_add(series, r, splat(1.0f)) * power;
}

// e^x - 1, which keeps its precision near 0.
NYBBLE_INLINE Floats exponential_minus_one(Floats x) {
  const auto [power, r, series] = exponential_parts(x);
  return multiply_add(series * r, power, power - splat(1.0f));
}

template <int kValue>
constexpr std::integral_constant<int, kValue> constant{};

// Calls visit(constant<count>) for a count from 1 to kMost, to pick a tile's size at run time.
template <int kMost, typename Visit>
NYBBLE_INLINE void with_constant(int64_t count, const Visit& visit) {
  if (count == kMost) return visit(constant<kMost>);
  if constexpr (kMost > 1) with_constant<kMost - 1>(count, visit);
}

// Rows dealt evenly into tiles, since a short last tile would run at a fraction of the speed.
class Tiling {
 public:
  Tiling(int64_t rows, int64_t most) : tiles(divide_up(rows, most)), size_(rows / tiles), larger_(rows % tiles) {}
  int64_t start(int64_t tile) const { return tile * size_ + std::min(tile, larger_); }
  int64_t size(int64_t tile) const { return size_ + (tile < larger_); }
  int64_t tile_of(int64_t row) const { return row < start(larger_) ? row / (size_ + 1) : (row - larger_) / size_; }

  const int64_t tiles;

 private:
  const int64_t size_, larger_;  // The first `larger_` tiles have one row more.
};

}  // namespace NYBBLE_ISA
