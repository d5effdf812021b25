// Attention without a mask or a cache, within each of several runs of rows: an image, or one of its windows.
//
// A vector's lanes are *queries*, so queries, scores and results are all held transposed, kSpan queries to a strip.
// Then a softmax needs no horizontal sums, and neither keys nor heads are padded.
//
// Keys come in blocks counted from their segment's start, and each block updates a running softmax. Lanes never mix,
// so a query's result depends only on its own segment, however the queries are shared among threads.

#include <stdexcept>

#include "kernels.h"
#include "rotary.h"
#include "strip.h"
#include "vector.h"

namespace NYBBLE_ISA {
namespace {

constexpr int kKeyBlock = 96;
constexpr int kPrefetchRows = 8;
// The queries that share one copying of the keys. They and their results should stay in the second-level cache.
constexpr int64_t kMostQueries = 512;

// Some of one segment's queries, in one head.
struct Task {
  int64_t first_query, queries, first_key, keys, head_offset;
};

// The unfinished attention of kSpan queries.
struct QueryStrip {
  static int64_t floats(int64_t head_size) { return (2 * head_size + 2) * kSpan; }

  QueryStrip(float* strips, int64_t index, int64_t head_size)
      : queries(strips + index * floats(head_size)),
        sums(queries + head_size * kSpan),
        largest(sums + head_size * kSpan),
        total(largest + kSpan) {}

  float *queries, *sums;   // [head_size, kSpan]: the scaled queries, and the weighted sums of values.
  float *largest, *total;  // [kSpan]: the largest score so far, and the sum of weights.
};

// Calls visit(address, column) for each vector of a [rows, kSpan] matrix.
template <typename Visit>
NYBBLE_INLINE void for_each_vector(float* strip, int64_t rows, const Visit& visit) {
  for (int64_t row = 0; row < rows; ++row) {
    NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) visit(strip + row * kSpan + c * kLanes, c);
  }
}

std::vector<Task> list_tasks(int64_t rows, Segments segments, int64_t width, int64_t head_size, int threads) {
  const int64_t fair_share = round_up(divide_up(rows * (width / head_size), 8 * threads), kSpan);
  const int64_t most = std::min(kMostQueries, fair_share);
  std::vector<Task> tasks;
  int64_t start = 0;
  for (int64_t s = 0; s < segments.count; ++s) {
    const int64_t length = segments.lengths[s];
    if (length < 1 || length > rows - start) throw std::out_of_range("a segment's length does not fit the rows");
    for (int64_t offset = 0; offset < width; offset += head_size) {
      for (int64_t first = 0; first < length; first += most) {
        tasks.push_back({start + first, std::min(most, length - first), start, length, offset});
      }
    }
    start += length;
  }
  if (start < rows) throw std::out_of_range("the segments' lengths add up to less than the rows");
  return tasks;
}

class SegmentAttention {
 public:
  SegmentAttention(Input queries, Input keys, Input values, std::optional<Input> rotation, int64_t head_size, Output y)
      : queries_(queries), keys_(keys), values_(values), rotation_(rotation), size_(head_size), y_(y) {}

  void attend(const Task& task) const {
    const int64_t strip_count = divide_up(task.queries, kSpan);
    static thread_local Scratch<float> scratch;
    float* const scores = scratch.reserve(kKeyBlock * (kSpan + 2 * size_) + strip_count * QueryStrip::floats(size_));
    float* const keys = scores + kKeyBlock * kSpan;
    float* const values = keys + kKeyBlock * size_;
    float* const strips = values + kKeyBlock * size_;

    start(task, strips);
    for (int64_t first = 0; first < task.keys; first += kKeyBlock) {
      const int64_t count = std::min<int64_t>(kKeyBlock, task.keys - first);
      copy_block(task.first_key + first, count, task.head_offset, keys, values);
      for (int64_t index = 0; index < strip_count; ++index) {
        const QueryStrip strip(strips, index, size_);
        multiply_strip(count, Input{keys, size_, size_}, dense_strip(strip.queries), false, {scores, kSpan, kSpan});
        weigh(scores, count, strip);
        multiply_strip(size_, Transposed{values, count, size_}, dense_strip(scores), true, {strip.sums, kSpan, kSpan});
      }
    }
    finish(task, strips);
  }

 private:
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
    if (rotation_) return rotate(head, (*rotation_)[row], size_ / 2, write);
    for (int64_t i = 0; i < size_; ++i) write(i, head[i]);
  }

  void start(const Task& task, float* strips) const {
    const float scale = 1 / std::sqrt(static_cast<float>(size_));
    for (int64_t first = 0; first < task.queries; first += kSpan) {
      const QueryStrip strip(strips, first / kSpan, size_);
      std::fill_n(strip.queries, QueryStrip::floats(size_), 0.0f);
      std::fill_n(strip.largest, kSpan, -3e38f);  // Finite, so that scores of minus infinity weigh 0 and not NaN.
      for (int64_t q = 0; q < std::min<int64_t>(kSpan, task.queries - first); ++q) {
        read_rotated(queries_, task.first_query + first + q, task.head_offset,
                     [=](int64_t i, float value) { strip.queries[i * kSpan + q] = value * scale; });
      }
    }
  }

  // Where they lie, a head's rows are so far apart that they would compete for the same few cache sets.
  void copy_block(int64_t first_row, int64_t count, int64_t head_offset, float* keys, float* values) const {
    for (int64_t row = first_row; row < first_row + count; ++row, keys += size_, values += size_) {
      read_rotated(keys_, row, head_offset, [=](int64_t i, float value) { keys[i] = value; });
      widen(head_of(values_, row, head_offset), size_, values);
    }
  }

  // Turns a block's scores into weights, and shrinks what came before to match a new largest score.
  void weigh(float* scores, int64_t count, QueryStrip strip) const {
    Floats largest[kColumns], totals[kColumns] = {}, shrink[kColumns];
    for_each_vector(strip.largest, 1, [&](const float* at, int c) { largest[c] = load(at); });
    for_each_vector(scores, count, [&](const float* at, int c) { largest[c] = max(largest[c], load(at)); });
    for_each_vector(scores, count, [&](float* at, int c) {
      const Floats weights = exponential(load(at) - largest[c]);
      store(at, weights);
      totals[c] += weights;
    });
    for_each_vector(strip.largest, 1, [&](float* at, int c) {
      shrink[c] = exponential(load(at) - largest[c]);
      store(at, largest[c]);
    });
    for_each_vector(strip.total, 1, [&](float* at, int c) { store(at, multiply_add(load(at), shrink[c], totals[c])); });
    for_each_vector(strip.sums, size_, [&](float* at, int c) { store(at, load(at) * shrink[c]); });
  }

  void finish(const Task& task, float* strips) const {
    for (int64_t q = 0; q < task.queries; ++q) {
      const QueryStrip strip(strips, q / kSpan, size_);
      const float factor = 1 / strip.total[q % kSpan];
      float* head = head_of(y_, task.first_query + q, task.head_offset);
      for (int64_t i = 0; i < size_; ++i) head[i] = strip.sums[i * kSpan + q % kSpan] * factor;
    }
  }

  const Input queries_, keys_, values_;
  const std::optional<Input> rotation_;
  const int64_t size_;
  const Output y_;
};

}  // namespace

void segment_attention(Pool& pool, int64_t rows, Input queries, Input keys, Input values, std::optional<Input> rotation,
                       Segments segments, int64_t head_size, Output y) {
  const std::vector<Task> tasks = list_tasks(rows, segments, y.width, head_size, pool.threads());
  const SegmentAttention attention(queries, keys, values, rotation, head_size, y);
  pool.for_each(tasks.size(), 1, [&](int64_t item) { attention.attend(tasks[item]); });
}

}  // namespace NYBBLE_ISA
