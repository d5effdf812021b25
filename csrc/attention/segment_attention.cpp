// Variable-length FlashAttention for encoders: both ways and with no KV cache, within each image, window or prompt.
//
// Keys come in blocks counted from their segment's start. So a query's result depends only on its own segment, however
// the queries are shared among threads. With a window, each strip of queries reads only the keys near it.

#include "attention/query_strips.h"
#include "attention/rope.h"
#include "kernels.h"
#include "runtime/scratch.h"
#include "simd/vector.h"

namespace NYBBLE_ISA {
namespace {

constexpr int kPrefetchRows = 8;
// The queries that share one copying of the keys. They and their results should stay in the second-level cache.
constexpr int64_t kMostQueries = 512;

// Rows [begin, end).
struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
  Range within(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
};

// Some of one segment's queries, in one head.
struct Task {
  Range queries, segment;
  int64_t head;
};

std::vector<Task> list_tasks(int64_t rows, Segments segments, int64_t heads, int threads) {
  const int64_t fair_share = round_up(divide_up(rows * heads, 8 * threads), kSpan);
  const int64_t most = std::min(kMostQueries, fair_share);
  std::vector<Task> tasks;
  for (int64_t s = 0, start = 0; start < rows; start += segments.lengths[s++]) {
    const Range segment{start, start + segments.lengths[s]};
    for (int64_t head = 0; head < heads; ++head) {
      for (int64_t first = start; first < segment.end; first += most) {
        tasks.push_back({segment.within({first, first + most}), segment, head});
      }
    }
  }
  return tasks;
}

class SegmentAttention {
 public:
  SegmentAttention(Input queries, Input keys, Input values, std::optional<Input> cos_sin, int64_t head_size,
                   SegmentScoring scoring, Output y)
      : queries_(queries),
        keys_(keys),
        values_(values),
        cos_sin_(cos_sin),
        size_(head_size),
        scoring_(scoring),
        y_(y) {}

  void attend(const Task& task) const {
    static thread_local Scratch<float> scratch;
    const auto [keys, values] = scratch.reserve_parts({kKeyBlock * size_, kKeyBlock * size_});
    const int64_t offset = task.head * size_, kv_offset = task.head / (queries_.width / keys_.width) * size_;
    const QueryStrips strips(task.queries.size(), size_, size_);
    for (int64_t q = 0; q < task.queries.size(); ++q) {
      read_rotated(queries_, task.queries.begin + q, offset, strips.writer(q, scoring_.scale));
    }
    const Range seen = seen_by(task.queries, task.segment);
    const float* const mask = scoring_.bias || scoring_.window < task.segment.size() ? mask_of(task, seen) : nullptr;
    const int64_t skipped = (seen.begin - task.segment.begin) / kKeyBlock * kKeyBlock;
    for (int64_t start = task.segment.begin + skipped; start < seen.end; start += kKeyBlock) {
      const Range block = seen.within({start, start + kKeyBlock});
      copy_block(block, kv_offset, keys, values);
      for (int64_t first = 0; first < task.queries.size(); first += kSpan) {
        const int64_t row = task.queries.begin + first;
        const Range part = seen_by({row, row + kSpan}, block);
        if (part.size() <= 0) continue;
        const int64_t at = (part.begin - block.begin) * size_;
        strips.attend_strip(first, part.size(), {keys + at, size_, size_}, {values + at, size_, size_},
                            [&](float* scores) {
                              if (mask != nullptr) add_mask(mask + first + (seen.end - 1 - part.begin), part, scores);
                            });
      }
    }
    for (int64_t q = 0; q < task.queries.size(); ++q) strips.finish(q, head_of(y_, task.queries.begin + q, offset));
  }

 private:
  // Those of `keys` that are in the window of any of `queries`.
  Range seen_by(Range queries, Range keys) const {
    return keys.within({queries.begin + 1 - scoring_.window, queries.end - 1 + scoring_.window});
  }

  // What is added to a score depends only on the distance, so one row serves as the whole mask. It starts with the
  // task's first query and the last key, and each step is to the next query or to the key before.
  const float* mask_of(const Task& task, Range keys) const {
    static thread_local Scratch<float> scratch;
    const int64_t length = round_up(task.queries.size(), kSpan) + keys.size() - 1;
    float* const mask = scratch.reserve(length);
    const int64_t reach = scoring_.bias ? scoring_.bias->width / 2 : 0;
    for (int64_t i = 0, distance = keys.end - 1 - task.queries.begin; i < length; ++i, --distance) {
      const float bias = scoring_.bias ? (*scoring_.bias)[task.head][reach + std::clamp(distance, -reach, reach)] : 0;
      mask[i] = std::abs(distance) < scoring_.window ? bias : -INFINITY;
    }
    return mask;
  }

  static void add_mask(const float* mask, Range keys, float* scores) {
    for (int64_t key = 0; key < keys.size(); ++key, scores += kSpan) {
      NYBBLE_UNROLL for (int q = 0; q < kSpan; q += kLanes) store(scores + q, load(scores + q) + load(mask - key + q));
    }
  }

  // One head of a row. Rows lie too far apart for the processor to guess the next, so a later one is fetched too.
  template <typename T>
  NYBBLE_INLINE T* head_of(Rows<T> x, int64_t row, int64_t head_offset) const {
    const T* later = x[row + kPrefetchRows] + head_offset;
    for (int64_t i = 0; i < size_; i += kCacheLine / sizeof(float)) __builtin_prefetch(later + i);
    return x[row] + head_offset;
  }

  // Calls write(dimension, value) for one head of a row of queries or keys.
  template <typename Write>
  NYBBLE_INLINE void read_rotated(Input x, int64_t row, int64_t head_offset, const Write& write) const {
    const float* head = head_of(x, row, head_offset);
    if (cos_sin_) return apply_rope(head, (*cos_sin_)[row], size_ / 2, write);
    for (int64_t i = 0; i < size_; ++i) write(i, head[i]);
  }

  // Where they lie, a head's rows are so far apart that they would compete for the same few cache sets.
  void copy_block(Range rows, int64_t head_offset, float* keys, float* values) const {
    for (int64_t row = rows.begin; row < rows.end; ++row, keys += size_, values += size_) {
      read_rotated(keys_, row, head_offset, [=](int64_t i, float value) { keys[i] = value; });
      widen(head_of(values_, row, head_offset), size_, values);
    }
  }

  const Input queries_, keys_, values_;
  const std::optional<Input> cos_sin_;
  const int64_t size_;
  const SegmentScoring scoring_;
  const Output y_;
};

}  // namespace

void segment_attention(Pool& pool, int64_t rows, Input queries, Input keys, Input values, std::optional<Input> cos_sin,
                       Segments segments, int64_t head_size, SegmentScoring scoring, Output y) {
  const std::vector<Task> tasks = list_tasks(rows, segments, y.width / head_size, pool.threads());
  const SegmentAttention attention(queries, keys, values, cos_sin, head_size, scoring, y);
  pool.for_each(tasks.size(), 1, [&](int64_t item) { attention.attend(tasks[item]); });
}

}  // namespace NYBBLE_ISA
