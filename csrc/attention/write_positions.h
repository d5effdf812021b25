// Rounds keys and values, and writes them in the layout of the KV cache.
#pragma once

#include "attention/kv_cache.h"
#include "attention/row_folds.h"
#include "matmul/strip.h"

namespace NYBBLE_ISA {

// A value that is not finite would spoil even the queries that weigh it by zero, and with them blocks that other
// requests may share. In the key, it reaches only those that see it.
template <typename T>
void cache_value(const float* computed, int64_t size, T* value, T* key) {
  int all_fit = true;
  for (int64_t i = 0; i < size; ++i) {
    const bool fits = std::abs(computed[i]) <= kLargest<T>;
    narrow(fits ? computed[i] : 0.0f, value + i);
    all_fit &= fits;
  }
  if (!all_fit) narrow(NAN, key);
}

NYBBLE_INLINE Ints codes_of(const float* from, int64_t count, float factor) {
  return round_to_ints(load_some(from, count) * splat(factor));
}

// Puts each `kRun` elements in a place of their own, `stride` apart.
template <int kRun, typename From, typename T>
NYBBLE_INLINE void scatter(const From* from, int64_t size, T* to, int64_t stride) {
  _Pragma("GCC unroll 4") for (int64_t i = 0; i < size; i += kRun, to += stride) {
    T run[kRun];
    std::copy_n(from + i, kRun, run);
    std::memcpy(to, run, sizeof run);
    asm("" : "+r"(to));  // Or GCC would use the scatter instructions, which are slower.
  }
}

// Writes the scales of some positions, and gives what their keys and values must be multiplied by to become codes.
template <typename T>
NYBBLE_INLINE void write_scales(int64_t count, Input keys, Input values, Page<T> page, int64_t offset,
                                float* key_factors, float* value_factors) {
  float key_sizes[kSpan], value_sizes[kSpan];
  (sizeof(T) == 1 ? largest_magnitudes<Input> : squared_lengths<Input>)(keys, count, keys.width, key_sizes);
  largest_magnitudes(values, count, values.width, value_sizes);
  for (int64_t r = 0; r < count; ++r) {
    const float key_scale = sizeof(T) == 1 ? key_sizes[r] / 127 : std::sqrt(key_sizes[r]) * (1 / kLargestShort);
    const float value_scale = value_sizes[r] * (1 / kLargestValueCode<T>);
    const bool is_finite = std::isfinite(key_scale) && std::isfinite(value_scale);
    *page.key_scale(offset + r) = is_finite ? key_scale : NAN;  // As in cache_value.
    *page.value_scale(offset + r) = is_finite ? value_scale : 0;
    key_factors[r] = 1 / key_scale, value_factors[r] = 1 / value_scale;
  }
}

// Writes the 16-bit codes of two values that share their lanes, as whole vectors.
NYBBLE_INLINE void write_pair(Input values, const float* factors, void* to) {
  const float even_factor = factors[0], odd_factor = factors[1];
  for_each_vector(values.width, [=](int64_t i, int64_t some) {
    const Ints even = codes_of(values[0] + i, some, even_factor), odd = codes_of(values[1] + i, some, odd_factor);
    const Ints pairs = (even & splat(0xFFFF)) | shift_left(odd, 16);
    std::memcpy(static_cast<int32_t*>(to) + i, &pairs, sizeof pairs);
  });
}

// Writes the keys and values of up to kSpan positions to a page, from `offset` on. The page's head may be the wider.
template <typename T>
void write_positions(int64_t count, Input keys, Input values, Page<T> page, int64_t offset) {
  const int64_t size = keys.width;
  if constexpr (kIsCode<T>) {
    float key_factors[kSpan], value_factors[kSpan];
    write_scales(count, keys, values, page, offset, key_factors, value_factors);
    static thread_local Scratch<int16_t> scratch;
    int16_t* const codes = scratch.reserve(round_up(size, kLanes));
    const auto rounded = [=](const float* row, float factor) {
      for_each_vector(size, [=](int64_t i, int64_t n) { store_as_shorts(codes + i, codes_of(row + i, n, factor)); });
      return codes;
    };
    for (int64_t r = 0; r < count; ++r) {
      scatter<2>(rounded(keys[r], key_factors[r]), size, page.key(offset + r, 0), 2 * page.positions);
    }
    const bool has_pairs = sizeof(T) == 2 && offset % 2 == 0 && page.size % kLanes == 0;
    int64_t r = 0;
    for (; has_pairs && r + 1 < count; r += 2) write_pair(values.from(r), value_factors + r, page.value(offset + r, 0));
    for (; r < count; ++r) scatter<1>(rounded(values[r], value_factors[r]), size, page.value(offset + r, 0), 2);
  } else {
    for (int64_t r = 0; r < count; ++r) {
      T* key = page.key(offset + r, 0);
      for (int64_t i = 0; i < size; ++i, key += page.positions) narrow(keys[r][i], key);
      cache_value(values[r], size, page.value(offset + r, 0), page.key(offset + r, 0));
    }
  }
}

}  // namespace NYBBLE_ISA
