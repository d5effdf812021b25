// Variable-length FlashAttention for encoders: both ways and with no KV cache, within each image, window or prompt.
//
// Keys and values are laid out a block at a time as a KV cache would hold them, and then meet the same tiles of queries
// as in PagedAttention. Blocks are counted from their segment's start. So a query's result depends only on its own
// segment, however the queries are shared among threads. With a window, each tile reads only the keys near it.

#include <numeric>

#include "attention/query_tile.h"
#include "attention/rope.h"
#include "attention/write_positions.h"
#include "kernels.h"
#include "runtime/scratch.h"
#include "simd/vector.h"

namespace NYBBLE_ISA {
namespace {

constexpr int kKeyBlock = kSegment;
// A task's queries share one laying out of the keys, which costs as much as some dozens of them.
constexpr int64_t kFewestQueries = 48, kMostQueries = 2048;

// Rows [begin, end).
struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
  Range part(const Tiling& tiling, int64_t i) const { return {begin + tiling.start(i), begin + tiling.start(i + 1)}; }
  Range within(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
};

// Some of one segment's queries, in one head.
struct Task {
  Range queries, segment;
  int64_t head;
};

std::vector<Task> list_tasks(int64_t rows, Segments segments, int64_t heads, int threads) {
  const int64_t fair_share = round_up(divide_up(rows * heads, 3 * threads), kFewestQueries);
  std::vector<Task> tasks;
  for (int64_t s = 0, start = 0; start < rows; start += segments.lengths[s++]) {
    const Range segment{start, start + segments.lengths[s]};
    const Tiling parts(segment.size(), std::min(kMostQueries, fair_share));
    for (int64_t head = 0; head < heads; ++head) {
      for (int64_t part = 0; part < parts.tiles; ++part) {
        tasks.push_back({segment.part(parts, part), segment, head});
      }
    }
  }
  return tasks;
}

// T is what keys and values are multiplied as: float, or int16_t codes.
template <typename T>
class SegmentAttention {
 public:
  SegmentAttention(Input queries, Input keys, Input values, std::optional<Input> cos_sin, int64_t head_size,
                   SegmentScoring scoring, Output y)
      : queries_(queries),
        keys_(keys),
        values_(values),
        cos_sin_(cos_sin),
        group_(queries.width / keys.width),
        size_(head_size),
        width_(round_up(head_size, kLanes)),
        stride_(width_ + kLanes),
        scoring_(scoring),
        y_(y) {}

  // The thread will probably take `later` next.
  void attend(const Task& task, const Task& later) const {
    const Tiling tiling(task.queries.size(), kStripRows);
    const int64_t tile_floats = QueryTile<T>::scratch_floats(size_);
    static thread_local Scratch<float> scratch;
    const auto [queries, results, next] =
        scratch.reserve_parts({tiling.tiles * tile_floats, task.queries.size() * stride_, kStripRows * stride_});
    const Range seen = seen_by(task.queries, task.segment);
    const float* const bias = scoring_.bias ? bias_by_distance(task, seen) : nullptr;
    for (Range block = block_at(task, seen.begin); block.begin < seen.end; block = block_at(task, block.end)) {
      const Runs<T> runs = lay_out(block, task.head);
      const Task& reader = block.end < seen.end ? task : later;
      Range following =
          block_at(reader, block.end < seen.end ? block.end : seen_by(later.queries, later.segment).begin);
      for (int64_t t = 0; t < tiling.tiles; ++t) {
        const Range rows = task.queries.part(tiling, t), keys = seen_by(rows, task.segment);
        if (keys.within(block).size() <= 0) continue;
        const bool is_first = block.begin <= keys.begin, is_last = block.end >= keys.end;
        const QueryTile<T> tile(queries + t * tile_floats, rows.size(), size_);
        if (is_first) tile.set_queries(rotated(of_head(queries_, task.head), rows), scoring_.scale);

        // Rows lie too far apart for the processor to guess the next. Each tile fetches a share of the following block.
        Prefetcher prefetcher(size_ * sizeof(float));
        if (is_last) prefetcher.add(of_head(y_, task.head).from(rows.begin), rows.size());
        if (is_first && t + 1 < tiling.tiles) prefetcher.add(of_head(queries_, task.head).from(rows.end), rows.size());
        const int64_t share = std::min<int64_t>(kStripRows, following.size());
        for (const Input& x : {keys_, values_}) prefetcher.add(of_head(x, reader.head).from(following.begin), share);
        following.begin += share;
        prefetcher.start(4 * kStripRows, QueryTile<T>::work(keys.within(block).size(), size_));

        const Output merged{results + tiling.start(t) * stride_, width_, stride_}, part{next, width_, stride_};
        const int64_t distance = block.begin - seen.begin + (task.queries.end - 1 - rows.begin);
        attend_block(tile, rows, runs, block, bias ? bias + distance : nullptr, prefetcher, is_first ? merged : part);
        for (int64_t r = 0; r < rows.size(); ++r) {
          const Softmax softmax{merged[r], width_};
          if (!is_first) softmax.merge({part[r], width_});
          if (is_last) softmax.finish(of_head(y_, task.head)[rows.begin + r], size_);
        }
      }
    }
  }

 private:
  // The block of keys that holds a row, less the whole strips that the task does not see. It may be empty.
  Range block_at(const Task& task, int64_t row) const {
    const int64_t start = task.segment.begin, end = seen_by(task.queries, task.segment).end;
    if (row >= end) return {end, end};
    return {start + (row - start) / kSpan * kSpan, std::min(start + round_up(row - start + 1, kKeyBlock), end)};
  }

  // Those of `keys` that are in the window of any of `queries`.
  Range seen_by(Range queries, Range keys) const {
    return keys.within({queries.begin + 1 - scoring_.window, queries.end - 1 + scoring_.window});
  }

  // The bias depends only on the distance, so one row serves all queries. It starts with the task's last query and the
  // first key, and each step is to the next key or to the query before. There is room for a strip of keys at each end.
  const float* bias_by_distance(const Task& task, Range keys) const {
    static thread_local Scratch<float> scratch;
    const int64_t length = task.queries.size() + keys.size() + 2 * kSpan, reach = scoring_.bias->width / 2;
    float* const bias = scratch.reserve(length);
    for (int64_t i = 0, distance = keys.begin - kSpan - (task.queries.end - 1); i < length; ++i, ++distance) {
      bias[i] = (*scoring_.bias)[task.head][reach + std::clamp(distance, -reach, reach)];
    }
    return bias + kSpan;
  }

  // `bias` is at the first of the rows and the first key of the block.
  void attend_block(const QueryTile<T>& tile, Range rows, const Runs<T>& runs, Range block, const float* bias,
                    Prefetcher& prefetcher, Output results) const {
    Visible visible[kStripRows];
    for (int64_t r = 0; r < rows.size(); ++r) {
      const Range keys = seen_by({rows.begin + r, rows.begin + r + 1}, block);
      visible[r] = {keys.begin - block.begin, keys.end - block.begin};
    }
    const auto add_bias = [bias](int64_t row, float* scores, int64_t from, int64_t to) {
      for (int64_t i = from; bias && i < to; i += kLanes) store(scores + i, load(scores + i) + load(bias - row + i));
    };
    typename QueryTile<T>::Weights weights;
    tile.weigh(runs, visible, add_bias, prefetcher, weights, results);
    tile.sum_values(runs, weights, prefetcher, results);
  }

  // The columns of a query head, or of the KV head that it uses.
  template <typename Value>
  Rows<Value> of_head(Rows<Value> x, int64_t head) const {
    return {x.data + (x.width == queries_.width ? head : uint32_t(head) / group_) * size_, size_, x.stride};
  }

  // Up to kSpan rows of a head's queries or keys, after RoPE. They last until this thread's next call.
  Input rotated(Input x, Range rows) const {
    if (!cos_sin_) return x.from(rows.begin);
    static thread_local Scratch<float> scratch;
    const Output y{scratch.reserve(kSpan * width_), size_, width_};
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      rotate(x[row], (*cos_sin_)[row], size_ / 2, y[row - rows.begin]);
    }
    return {y.data, y.width, y.stride};
  }

  // Writes a block to a small KV cache in this thread's own memory.
  Runs<T> lay_out(Range block, int64_t head) const {
    static thread_local Scratch<T> codes;
    static thread_local Scratch<float> scales;
    const auto [keys, values] = codes.reserve_parts({kKeyBlock * width_, kKeyBlock * width_});
    constexpr int kPages = kKeyBlock / kSpan;
    const Cache cache{keys, values, Element::kFloat32, scales.reserve(2 * kKeyBlock), 16, kPages, 1, width_, kSpan};
    int32_t table[kPages];
    std::iota(std::begin(table), std::end(table), 0);
    for (int64_t start = block.begin, page = 0; start < block.end; start += kSpan, ++page) {
      const Range rows = block.within({start, start + kSpan});
      write_positions(rows.size(), rotated(of_head(keys_, head), rows), of_head(values_, head).from(start),
                      Page<T>::of(cache, page, 0), 0);
    }
    return {cache, table, 0, 0, block.size()};
  }

  const Input queries_, keys_, values_;
  const std::optional<Input> cos_sin_;
  const uint32_t group_;
  const int64_t size_, width_, stride_;
  const SegmentScoring scoring_;
  const Output y_;
};

}  // namespace

void segment_attention(Pool& pool, int64_t rows, Input queries, Input keys, Input values, std::optional<Input> cos_sin,
                       Segments segments, int64_t head_size, SegmentScoring scoring, bool exact, Output y) {
  const std::vector<Task> tasks = list_tasks(rows, segments, y.width / head_size, pool.threads());
  const auto run = [&](auto type) {
    const SegmentAttention<decltype(type)> attention(queries, keys, values, cos_sin, head_size, scoring, y);
    pool.for_each(tasks.size(), 1,
                  [&](int64_t item) { attention.attend(tasks[item], tasks[(item + 1) % tasks.size()]); });
  };
  exact ? run(float{}) : run(int16_t{});
}

}  // namespace NYBBLE_ISA
