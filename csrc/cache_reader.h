// Reads one head of one sequence from the paged cache, a span of positions at a time, for any block and head size.
#pragma once

#include "kernels.h"
#include "strip.h"
#include "vector.h"

namespace NYBBLE_ISA {

// Strips point into the cache itself if `in_place` and the shape allows it. Otherwise they are widened to float32 in
// `staged`, which has room for kSpan rows of the head size rounded up to kSpan. Their values are the same either way.
template <typename T>
class CacheReader {
 public:
  CacheReader(const Cache& cache, const int32_t* block_table, int64_t head, int64_t end, float* staged, bool in_place)
      : cache_(cache), block_table_(block_table), head_(head), end_(end), staged_(staged), in_place_(in_place) {}

  // Calls visit(keys), where keys is [head_size, kSpan]. Positions from `end` on hold whatever was there before.
  template <typename Visit>
  void visit_keys(int64_t start, const Visit& visit) const {
    const int64_t size = cache_.head_size, block_size = cache_.block_size;
    if (in_place_ && block_size % kLanes == 0) {
      const auto half = [&](int index) {
        const Run run = run_at(cache_.keys, start + index * kLanes < end_ ? start + index * kLanes : start);
        return run.page + run.offset;
      };
      return visit(Strip<T>{half(0), half(1), block_size, half(2), half(3)});
    }
    float* const staged = staged_;
    for_each_run(cache_.keys, start, [=](Run run) {
      float* to = staged + (run.position - start);
      for (int64_t i = 0; i < size; ++i) widen(run.page + i * block_size + run.offset, run.count, to + i * kSpan);
    });
    visit(dense_strip(staged));
  }

  // Calls visit(values, position, count, dimension), in order of position, for pieces that cover the span up to
  // `end`. A piece is [count, kSpan]: `count` positions from `position`, and kSpan dimensions from `dimension`.
  template <typename Visit>
  void visit_values(int64_t start, const Visit& visit) const {
    const int64_t size = cache_.head_size, width = round_up(size, kSpan);
    if (in_place_ && size == width) {
      return for_each_run(cache_.values, start, [&](Run run) {
        const Run next = run_at(cache_.values, std::min(run.position + kSpan, end_ - 1));
        const T *now = run.page + run.offset * size, *later = next.page + next.offset * size;
        for (int64_t i = 0; i < size; i += kSpan) {
          visit(Strip<T>{now + i, now + i + kLanes, size, later + i, later + i + kLanes}, run.position,
                std::min(run.count, end_ - run.position), i);
        }
      });
    }
    float* const staged = staged_;
    for_each_run(cache_.values, start, [=](Run run) {
      float* to = staged + (run.position - start) * width;
      for (int64_t i = 0; i < run.count; ++i) widen(run.page + (run.offset + i) * size, size, to + i * width);
    });
    for (int64_t i = 0; i < width; i += kSpan) {
      visit(Strip<float>{staged + i, staged + i + kLanes, width}, start, std::min<int64_t>(kSpan, end_ - start), i);
    }
  }

 private:
  // The positions from `position` that share a page and a span.
  struct Run {
    const T* page;
    int64_t offset, position, count;
  };

  Run run_at(const void* pages, uint32_t position) const {
    const uint32_t block_size = cache_.block_size, offset = position % block_size;
    const int64_t page = block_table_[position / block_size] * cache_.heads + head_;
    return {static_cast<const T*>(pages) + page * cache_.head_size * block_size, offset, position,
            std::min(block_size - offset, kSpan - position % kSpan)};
  }

  template <typename Visit>
  void for_each_run(const void* pages, int64_t start, const Visit& visit) const {
    for (int64_t position = start; position < std::min(start + kSpan, end_);) {
      const Run run = run_at(pages, position);
      visit(run);
      position += run.count;
    }
  }

  const Cache& cache_;
  const int32_t* const block_table_;
  const int64_t head_, end_;
  float* const staged_;
  const bool in_place_;
};

}  // namespace NYBBLE_ISA
