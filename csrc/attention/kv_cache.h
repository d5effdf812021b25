// The paged KV cache: its types, its layout, and a view of one sequence's part of it.
//
// The cache holds floats, or integer codes with a scale for each key and each value. One instruction multiplies twice
// as many 16-bit integers as floats, and adds neighbours up. So codes lie in pairs along the axis that is summed: a
// lane holds two dimensions of one key, or one dimension of two values.
#pragma once

#include "kernels.h"
#include "runtime/scratch.h"
#include "simd/vector.h"

namespace NYBBLE_ISA {

constexpr int kSegment = 256;  // The positions that are read at a time.

template <typename T>
constexpr bool kIsCode = std::is_integral_v<T>;
template <typename T>
constexpr int kPerLane = kIsCode<T> ? 2 : 1;

// No sum of products may pass 32 bits. A key's or query's 16-bit codes have a *length* of kLargestShort, which bounds
// their product at any head size. A value's *largest* code is smaller, to leave room for a segment's weights.
constexpr float kLargestShort = 32767;
template <typename T>
constexpr float kLargestValueCode = sizeof(T) == 1 ? 127 : 4095;

// Calls visit with a value of the type that the cache holds.
template <typename Visit>
void with_cached_type(const Cache& cache, const Visit& visit) {
  if (cache.scales == nullptr) return with_type(cache.element, visit);
  cache.code_bits == 8 ? visit(int8_t{}) : visit(int16_t{});
}

// One head of one block.
template <typename T>
struct Page {
  static Page of(const Cache& cache, int64_t block, int64_t head) {
    const int64_t page = block * cache.heads + head, size = cache.head_size, positions = cache.block_size;
    return {static_cast<T*>(cache.keys) + page * size * positions,
            static_cast<T*>(cache.values) + page * size * round_up(positions, kPerLane<T>),
            kIsCode<T> ? cache.scales + page * 2 * positions : nullptr, size, positions};
  }

  T* key(uint64_t offset, uint64_t dimension) const { return keys + place(dimension, offset, positions); }
  T* value(uint64_t offset, uint64_t dimension) const { return values + place(offset, dimension, size); }
  float* key_scale(int64_t offset) const { return scales + offset; }
  float* value_scale(int64_t offset) const { return scales + positions + offset; }

  T *keys, *values;
  float* scales;
  int64_t size, positions;

 private:
  static uint64_t place(uint64_t summed, uint64_t lane, uint64_t lanes) {
    return (summed / kPerLane<T> * lanes + lane) * kPerLane<T> + summed % kPerLane<T>;
  }
};

// Up to a segment of one head of one sequence, as runs of kLanes positions. They point into the cache if its shape is
// whole vectors, and otherwise into a copy. Positions past the last hold whatever was there, with scales of zero.
template <typename T>
class Runs {
 public:
  // `begin` is a multiple of kLanes.
  Runs(const Cache& cache, const int32_t* block_table, int64_t head, int64_t begin, int64_t end) {
    const uint32_t block_size = cache.block_size;
    const int64_t runs = divide_up(end - begin, kLanes), width = round_up(cache.head_size, kLanes);
    const bool in_place = block_size % kLanes == 0 && width == cache.head_size;
    static thread_local Scratch<T> scratch;
    T* const copies = in_place ? nullptr : scratch.reserve(runs * 2 * width * kLanes);
    key_stride = (in_place ? block_size : kLanes) * kPerLane<T>;
    value_stride = width * kPerLane<T>;
    for (int64_t run = 0; run < runs; ++run) {
      const uint32_t first = begin + run * kLanes;
      const auto page_at = [&](uint32_t at) { return Page<T>::of(cache, block_table[at / block_size], head); };
      if (in_place) {
        point(run, page_at(first), first % block_size);
        continue;
      }
      float scales[2 * kLanes] = {};
      T* const run_scratch = copies + run * 2 * width * kLanes;
      const Page<T> copy{run_scratch, run_scratch + width * kLanes, scales, width, kLanes};
      for (uint32_t at = first; at < std::min<int64_t>(first + kLanes, end); ++at) {
        copy_position(page_at(at), at % block_size, copy, at - first);
      }
      point(run, copy, 0);
    }
    std::fill(keys + runs, std::end(keys), keys[runs - 1]);
    std::fill(values + runs, std::end(values), values[runs - 1]);
    if constexpr (kIsCode<T>) {
      std::fill(key_scales + (end - begin), key_scales + round_up(runs, kColumns) * kLanes, 0.0f);
      std::fill(value_scales + (end - begin), value_scales + round_up(runs, kColumns) * kLanes, 0.0f);
    }
  }

  // The last run is repeated, for those that read two at a time.
  const T *keys[kSegment / kLanes], *values[kSegment / kLanes];
  int64_t key_stride, value_stride;  // From one lane's worth of the summed axis to the next.
  float key_scales[kSegment], value_scales[kSegment];

 private:
  void point(int64_t run, const Page<T>& page, int64_t offset) {
    keys[run] = page.key(offset, 0);
    values[run] = page.value(offset, 0);
    if constexpr (kIsCode<T>) {
      store(key_scales + run * kLanes, load(page.key_scale(offset)));
      store(value_scales + run * kLanes, load(page.value_scale(offset)));
    }
  }

  static void copy_position(const Page<T>& from, int64_t offset, const Page<T>& to, int64_t lane) {
    for (int64_t i = 0; i < from.size; ++i) {
      *to.key(lane, i) = *from.key(offset, i);
      *to.value(lane, i) = *from.value(offset, i);
    }
    if constexpr (kIsCode<T>) {
      *to.key_scale(lane) = *from.key_scale(offset);
      *to.value_scale(lane) = *from.value_scale(offset);
    }
  }
};

}  // namespace NYBBLE_ISA
