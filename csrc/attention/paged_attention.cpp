// PagedAttention (Kwon et al., 2023), split over the context as in Flash-Decoding, for prefill and decode alike.
//
// A context is split into segments at fixed absolute positions. Each segment has its own softmax, and the segments
// are merged in order. A position that a query cannot see adds an exact zero. So a query's result depends neither on
// the queries beside it, nor on the block size, nor on whether one thread took all its segments or many took one each.

#include "attention/chunks.h"
#include "attention/kv_cache.h"
#include "attention/online_softmax.h"
#include "attention/query_tile.h"
#include "kernels.h"
#include "runtime/scratch.h"
#include "simd/vector.h"

namespace NYBBLE_ISA {
namespace {

constexpr int kQueryRows = 96;                  // The queries that share one reading of the cache.
constexpr int64_t kMostSharedFloats = 4 << 20;  // Bounds the segments' results that wait to be merged.

// Some of one sequence's new tokens, with the query heads that share one KV head.
struct Task : Chunk {
  int64_t kv_head;
  int64_t end_visible;  // No token sees this position, or any later one.
  const Task* next = nullptr;
};

template <typename T>
class Attention {
 public:
  Attention(Input queries, Cache cache, CausalScoring scoring, Output y)
      : queries_(queries),
        cache_(cache),
        scoring_(scoring),
        y_(y),
        size_(cache.head_size),
        group_(queries.width / size_ / cache.heads),
        width_(round_up(size_, kSpan)),
        stride_(width_ + kLanes) {}

  void run(Pool& pool, int64_t rows, Sequences sequences) const {
    const std::vector<Task> tasks = list_tasks(rows, sequences);
    int64_t floats = 0;
    for (const Task& task : tasks) floats += (end_segment(task) - first_segment(task)) * result_floats(task);
    if (static_cast<int64_t>(tasks.size()) < 4 * pool.threads() && floats <= kMostSharedFloats) {
      return share_segments(pool, tasks);
    }
    pool.for_each(tasks.size(), 1, [&](int64_t item) {
      const Task& task = tasks[item];
      static thread_local Scratch<float> scratch;
      const auto [merged, next] = scratch.reserve_parts({result_floats(task), result_floats(task)});
      float* const queries = prepare_queries(task);
      attend(task, queries, first_segment(task), merged);
      for (int64_t segment = first_segment(task) + 1; segment < end_segment(task); ++segment) {
        attend(task, queries, segment, next);
        merge(task, merged, next);
      }
      finish(task, merged);
    });
  }

 private:
  std::vector<Task> list_tasks(int64_t rows, Sequences sequences) const {
    std::vector<Task> tasks;
    const int64_t most = std::max<int64_t>(1, kQueryRows / group_);
    for_each_chunk(rows, sequences, [&](const Chunk& chunk) {
      for (int64_t first = 0; first < chunk.tokens; first += most) {
        const Chunk part = chunk.part(first, most);
        int64_t end = 0;
        for (int64_t token = 0; token < part.tokens; ++token) end = std::max(end, end_visible(part, token));
        end = std::min(end, chunk.end_position());
        for (int64_t head = 0; head < cache_.heads; ++head) tasks.push_back({part, head, end});
      }
    });
    std::reverse(tasks.begin(), tasks.end());  // The last tokens of a prompt have the most to read, so they go first.
    for (size_t i = 1; i < tasks.size(); ++i) tasks[i - 1].next = &tasks[i];
    return tasks;
  }

  // With too few tasks to keep every thread busy, as when one long sequence decodes, segments are shared out.
  void share_segments(Pool& pool, const std::vector<Task>& tasks) const {
    struct Piece {
      const Task* task;
      int64_t segment, offset;
    };
    std::vector<Piece> pieces;
    std::vector<int64_t> offsets;
    int64_t floats = 0;
    for (const Task& task : tasks) {
      offsets.push_back(floats);
      for (int64_t segment = first_segment(task); segment < end_segment(task); ++segment) {
        pieces.push_back({&task, segment, floats});
        floats += result_floats(task);
      }
    }
    static thread_local Scratch<float> scratch;
    float* const results = scratch.reserve(floats);
    pool.for_each(pieces.size(), 1, [&](int64_t i) {
      const auto& [task, segment, offset] = pieces[i];
      attend(*task, prepare_queries(*task), segment, results + offset);
    });
    pool.for_each(tasks.size(), 8, [&](int64_t i) {
      const Task& task = tasks[i];
      float* merged = results + offsets[i];
      for (int64_t next = 1; next < end_segment(task) - first_segment(task); ++next) {
        merge(task, merged, merged + next * result_floats(task));
      }
      finish(task, merged);
    });
  }

  int64_t first_visible(int64_t position) const { return std::max<int64_t>(0, position + 1 - scoring_.window); }
  int64_t end_visible(const Chunk& chunk, int64_t token) const {
    return chunk.first_position + token + 1 + (scoring_.ahead == nullptr ? 0 : scoring_.ahead[chunk.first_row + token]);
  }
  int64_t first_segment(const Task& task) const { return first_visible(task.first_position) / kSegment; }
  int64_t end_segment(const Task& task) const { return divide_up(task.end_visible, kSegment); }
  std::pair<int64_t, int64_t> positions(const Task& task, int64_t segment) const {
    return {std::max(segment * kSegment, first_visible(task.first_position) / kSpan * kSpan),
            std::min((segment + 1) * kSegment, task.end_visible)};
  }
  int64_t result_floats(const Task& task) const { return task.tokens * group_ * stride_; }
  Softmax softmax(float* results, int64_t query) const { return {results + query * stride_, width_}; }
  int64_t head_of(const Task& task, int64_t query) const { return task.kv_head * group_ + query % group_; }
  int64_t head_offset(const Task& task, int64_t query) const { return head_of(task, query) * size_; }

  // Lays the task's queries out in tiles. They last until this thread's next call.
  float* prepare_queries(const Task& task) const {
    const Tiling tiling(task.tokens * group_, kStripRows);
    // Rows lie too far apart for the processor to guess, and another core may have written them.
    for (int64_t row = task.first_row; row < task.first_row + task.tokens; ++row) {
      for (int64_t i = head_offset(task, 0), end = i + group_ * size_; i < end; i += kCacheLine / sizeof(float)) {
        prefetch_far(queries_[row] + i);
        prefetch_far(y_[row] + i);
      }
    }
    static thread_local Scratch<float> scratch;
    float* const queries = scratch.reserve(tiling.tiles * QueryTile<T>::scratch_floats(size_));
    for (int64_t tile = 0, q = 0; tile < tiling.tiles; ++tile) {
      for (int64_t row = 0; row < tiling.size(tile); ++row, ++q) {
        const float* query = queries_[task.first_row + q / group_] + head_offset(task, q);
        tile_at(queries, tile).set_query(row, query, scoring_.scale);
      }
    }
    return queries;
  }

  QueryTile<T> tile_at(float* queries, int64_t tile) const {
    return {queries + tile * QueryTile<T>::scratch_floats(size_), size_};
  }

  // Computes one segment's unfinished softmax for each of the task's queries.
  void attend(const Task& task, float* queries, int64_t segment, float* results) const {
    const auto [begin, end] = positions(task, segment);
    Runs<T> runs(cache_, task.block_table, task.kv_head, begin, end);
    // A thread mostly takes segments and tasks in their order.
    const bool is_last = segment + 1 == end_segment(task);
    if (const Task* next = is_last ? task.next : &task) {
      const auto [from, to] = positions(*next, is_last ? first_segment(*next) : segment + 1);
      runs.precede(cache_, next->block_table, next->kv_head, from, to);
    }
    const Tiling tiling(task.tokens * group_, kStripRows);
    for (int64_t tile = 0; tile < tiling.tiles; ++tile) {
      const int64_t first = tiling.start(tile);
      Visible visible[kStripRows];
      for (int64_t row = 0; row < tiling.size(tile); ++row) {
        const int64_t token = (first + row) / group_;
        visible[row] = {first_visible(task.first_position + token) - begin,
                        std::min(end_visible(task, token), end) - begin};
      }
      with_constant<kStripRows>(tiling.size(tile), [&](auto rows) {
        const Output part{results + first * stride_, width_, stride_};
        const QueryTile<T> some = tile_at(queries, tile);
        tile == 0 ? some.template attend<rows(), true>(runs, visible, scoring_.soft_cap, part)
                  : some.template attend<rows(), false>(runs, visible, scoring_.soft_cap, part);
      });
    }
  }

  void merge(const Task& task, float* merged, float* next) const {
    for (int64_t q = 0; q < task.tokens * group_; ++q) softmax(merged, q).merge(softmax(next, q));
  }

  void finish(const Task& task, float* merged) const {
    for (int64_t q = 0; q < task.tokens * group_; ++q) {
      if (scoring_.sinks != nullptr) softmax(merged, q).add_sink(scoring_.sinks[head_of(task, q)]);
      softmax(merged, q).finish(y_[task.first_row + q / group_] + head_offset(task, q), size_);
    }
  }

  const Input queries_;
  const Cache cache_;
  const CausalScoring scoring_;
  const Output y_;
  const int64_t size_, group_, width_, stride_;
};

}  // namespace

void paged_attention(Pool& pool, int64_t rows, Input queries, Cache cache, Sequences sequences, CausalScoring scoring,
                     Output y) {
  with_cached_type(
      cache, [&](auto type) { Attention<decltype(type)>(queries, cache, scoring, y).run(pool, rows, sequences); });
}

}  // namespace NYBBLE_ISA
