// PagedAttention (Kwon et al., 2023), split over the context as in Flash-Decoding, for prefill and decode alike.
//
// A context is split into segments at fixed absolute positions. Each segment has its own softmax, and the segments
// are merged in order. A position that a query cannot see adds an exact zero. So a query's result depends neither on
// the queries beside it, nor on the block size, nor on whether one thread took all its segments or many took one each.

#include "attention/chunks.h"
#include "attention/kv_cache.h"
#include "attention/online_softmax.h"
#include "attention/prefetcher.h"
#include "attention/query_tile.h"
#include "elementwise/activations.h"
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
};

// One segment of a task's context. The task may be null.
struct Piece {
  const Task* task;
  int64_t segment;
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
        width_(round_up(size_, kLanes)),
        stride_(width_ + kLanes) {}

  void run(Pool& pool, int64_t rows, Sequences sequences) const {
    const std::vector<Task> tasks = list_tasks(rows, sequences);
    int64_t floats = 0;
    for (const Task& task : tasks) floats += shared_floats(task);
    if (static_cast<int64_t>(tasks.size()) < 4 * pool.threads() && floats <= kMostSharedFloats) {
      return share_segments(pool, tasks);
    }
    pool.for_each(tasks.size(), 1, [&](int64_t item) {
      const Task& task = tasks[item];
      static thread_local Scratch<float> scratch;
      const auto [queries, merged, next] =
          scratch.reserve_parts({query_floats(task), result_floats(task), result_floats(task)});
      prepare_queries(task, queries);
      const Task* later = &task == &tasks.back() ? nullptr : &task + 1;  // A thread mostly takes tasks in their order.
      for (int64_t segment = first_segment(task); segment < end_segment(task); ++segment) {
        const Piece following = segment + 1 < end_segment(task) ? Piece{&task, segment + 1}
                                                                : Piece{later, later ? first_segment(*later) : 0};
        const bool is_first = segment == first_segment(task);
        attend({&task, segment}, following, queries, is_first ? merged : next);
        for (int64_t q = 0; q < task.tokens * group_ && !is_first; ++q) softmax(merged, q).merge(softmax(next, q));
      }
      for (int64_t q = 0; q < task.tokens * group_; ++q) finish(task, merged, q);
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
        for (int64_t head = cache_.heads; head-- > 0;) tasks.push_back({part, head, end});
      }
    });
    std::reverse(tasks.begin(), tasks.end());  // The last tokens of a prompt have the most to read, so they go first.
    return tasks;
  }

  // With too few tasks to keep every thread busy, as when one long sequence decodes, segments are shared out.
  void share_segments(Pool& pool, const std::vector<Task>& tasks) const {
    std::vector<int64_t> offsets;  // Of each task's queries, which its segments' results follow.
    int64_t floats = 0;
    for (const Task& task : tasks) offsets.push_back(std::exchange(floats, floats + shared_floats(task)));
    // The heads of a block are neighbours in memory, so the processor's prefetcher runs on from one into the next.
    std::vector<Piece> pieces;
    for (const Task* first = tasks.data(); first < tasks.data() + tasks.size(); first += cache_.heads) {
      for (int64_t segment = first_segment(*first); segment < end_segment(*first); ++segment) {
        for (int64_t head = 0; head < cache_.heads; ++head) pieces.push_back({first + head, segment});
      }
    }
    pieces.push_back({nullptr, 0});
    static thread_local Scratch<float> scratch;
    float* const memory = scratch.reserve(floats);
    const int64_t serial = floats > kSerialValues ? 1 : INT64_MAX;
    pool.for_each(tasks.size(), serial, [&](int64_t i) { prepare_queries(tasks[i], memory + offsets[i]); });
    pool.for_each(pieces.size() - 1, 1, [&](int64_t i) {
      const auto& [task, segment] = pieces[i];
      float* const queries = memory + offsets[task - tasks.data()];
      float* const results = queries + query_floats(*task) + (segment - first_segment(*task)) * result_floats(*task);
      attend(pieces[i], pieces[i + 1], queries, results);
    });
    pool.for_each(tasks.size() * group_, serial, [&](int64_t i) {
      const Task& task = tasks[i / group_];
      float* const results = memory + offsets[i / group_] + query_floats(task);
      for (int64_t q = i % group_; q < task.tokens * group_; q += group_) {
        for (int64_t next = 1; next < end_segment(task) - first_segment(task); ++next) {
          softmax(results, q).merge(softmax(results + next * result_floats(task), q));
        }
        finish(task, results, q);
      }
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
  int64_t query_floats(const Task& task) const {
    return divide_up(task.tokens * group_, kStripRows) * QueryTile<T>::scratch_floats(size_);
  }
  int64_t result_floats(const Task& task) const { return task.tokens * group_ * stride_; }
  int64_t shared_floats(const Task& task) const {
    return query_floats(task) + (end_segment(task) - first_segment(task)) * result_floats(task);
  }
  Softmax softmax(float* results, int64_t query) const { return {results + query * stride_, width_}; }
  int64_t head_of(const Task& task, int64_t query) const { return task.kv_head * group_ + query % group_; }
  int64_t head_offset(const Task& task, int64_t query) const { return head_of(task, query) * size_; }

  // Lays the task's queries out in tiles.
  void prepare_queries(const Task& task, float* queries) const {
    const Tiling tiling(task.tokens * group_, kStripRows);
    // Rows lie too far apart for the processor to guess, and another core may have written them.
    for (int64_t row = task.first_row; row < task.first_row + task.tokens; ++row) {
      for (int64_t i = head_offset(task, 0), end = i + group_ * size_; i < end; i += kCacheLine / sizeof(float)) {
        prefetch_far(queries_[row] + i);
        prefetch_far(y_[row] + i);
      }
    }
    for (int64_t tile = 0; tile < tiling.tiles; ++tile) {
      const float* rows[kStripRows];
      for (int64_t row = 0, q = tiling.start(tile); row < tiling.size(tile); ++row, ++q) {
        rows[row] = queries_[task.first_row + q / group_] + head_offset(task, q);
      }
      tile_at(queries, tiling, tile).set_queries(rows, scoring_.scale);
    }
  }

  QueryTile<T> tile_at(float* queries, const Tiling& tiling, int64_t tile) const {
    return {queries + tile * QueryTile<T>::scratch_floats(size_), tiling.size(tile), size_};
  }

  // Memory is never idle if a segment's values are fetched while its keys are read, and the next keys while those are.
  Prefetcher prefetcher_for(Piece own, Piece following, int64_t tiles) const {
    constexpr int kPositions = 16;
    Prefetcher prefetcher(kPositions * size_ * sizeof(T));
    const auto for_each_page = [&](Piece piece, const auto& visit) {
      const auto [begin, end] = positions(*piece.task, piece.segment);
      for (uint32_t at = begin, block_size = cache_.block_size; at < end; at += kPositions) {
        visit(Page<T>::of(cache_, piece.task->block_table[at / block_size], piece.task->kv_head), at % block_size);
      }
    };
    for_each_page(own, [&](const Page<T>& page, int64_t at) { prefetcher.add(page.values + at * size_); });
    if (following.task != nullptr) {
      for_each_page(following, [&](const Page<T>& page, int64_t at) {
        prefetcher.add(page.keys + at * size_);
        if constexpr (kIsCode<T>) prefetch_far(page.key_scale(at)), prefetch_far(page.value_scale(at));
      });
    }
    prefetcher.start(2 * kSegment / kPositions, tiles * QueryTile<T>::work(kSegment, size_));
    return prefetcher;
  }

  // Computes one segment's unfinished softmax for each of the task's queries.
  void attend(Piece piece, Piece following, float* queries, float* results) const {
    const Task& task = *piece.task;
    const auto [begin, end] = positions(task, piece.segment);
    const Runs<T> runs(cache_, task.block_table, task.kv_head, begin, end);
    const Tiling tiling(task.tokens * group_, kStripRows);
    Prefetcher prefetcher = prefetcher_for(piece, following, tiling.tiles);
    static thread_local Scratch<typename QueryTile<T>::Weights> scratch;
    auto* const weights = scratch.reserve(tiling.tiles);
    const auto results_of = [&](int64_t tile) { return Output{results, width_, stride_}.from(tiling.start(tile)); };
    const auto cap = [soft_cap = scoring_.soft_cap](int64_t, float* scores, int64_t from, int64_t to) {
      for (int64_t i = from; soft_cap && i < to; i += kLanes)
        store(scores + i, soft_capped(load(scores + i), *soft_cap));
    };
    for (int64_t tile = 0; tile < tiling.tiles; ++tile) {
      Visible visible[kStripRows];
      for (int64_t row = 0; row < tiling.size(tile); ++row) {
        const int64_t token = (tiling.start(tile) + row) / group_;
        visible[row] = {first_visible(task.first_position + token) - begin,
                        std::min(end_visible(task, token), end) - begin};
      }
      tile_at(queries, tiling, tile).weigh(runs, visible, cap, prefetcher, weights[tile], results_of(tile));
    }
    for (int64_t tile = 0; tile < tiling.tiles; ++tile) {
      tile_at(queries, tiling, tile).sum_values(runs, weights[tile], prefetcher, results_of(tile));
    }
  }

  void finish(const Task& task, float* merged, int64_t query) const {
    if (scoring_.sinks != nullptr) softmax(merged, query).add_sink(scoring_.sinks[head_of(task, query)]);
    softmax(merged, query).finish(y_[task.first_row + query / group_] + head_offset(task, query), size_);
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
