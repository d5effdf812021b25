// MLA with weight absorption, in three jobs:
//
// 1. Each head's queries are multiplied by its key weight, which takes them to the latents' space.
// 2. All heads attend to the cache together, so it is read once. A long context is cut into pieces for several threads.
// 3. The pieces are merged in order, and each head's weighted sum of latents is multiplied by its value weight.

#include "attention/mla.h"
#include "runtime/scratch.h"

namespace NYBBLE_ISA {
namespace {

// A query is one head of one token.
constexpr int64_t kTaskQueries = 128;  // They and their sums should stay in the second-level cache.
constexpr int64_t kPassRows = 8192;    // Of queries and their pieces' results. Bounds the working memory.

// A chunk's queries, against positions [begin, end).
struct Piece {
  Chunk chunk;
  int64_t begin, end;
  int64_t first_token = 0;   // Of the chunk, within the pass.
  int64_t first_result = 0;  // Each query has a row of results.
};

class Pass {
 public:
  Pass(const LatentAttention& attention, std::vector<Piece> pieces)
      : attention_(attention),
        heads_(attention.kv_b_proj.heads),
        latent_(attention.cache.latent_size),
        stride_(strip_stride(latent_)),
        pieces_(std::move(pieces)) {
    int64_t results = 0;
    for (Piece& piece : pieces_) {
      const Chunk& chunk = piece.chunk;
      for (int64_t token = 0; token < chunk.tokens && piece.begin == 0; ++token)
        rows_.push_back(chunk.first_row + token);
      piece.first_token = rows_.size() - chunk.tokens;
      piece.first_result = std::exchange(results, results + chunk.tokens * heads_);
    }
    static thread_local Scratch<float> scratch;
    const int64_t queries = heads_ * rows_.size();
    const auto parts = scratch.reserve_parts({results * stride_, queries * stride_});
    results_ = parts[0];
    vectors_ = parts[1];
  }

  template <typename T>
  void run(Pool& pool) const {
    pool.for_each(heads_, 1, [&](int64_t head) { absorb_queries<T>(head); });
    // If the pieces are too few for the threads, their queries are shared out too, in whole strips.
    const int64_t parts = pool.threads() == 1 ? 1 : divide_up(2 * pool.threads(), pieces_.size());
    pool.for_each(pieces_.size() * parts, 1, [&](int64_t i) {
      const Piece& piece = pieces_[i / parts];
      const int64_t queries = piece.chunk.tokens * heads_, most = round_up(divide_up(queries, parts), kSpan);
      const int64_t first = i % parts * most;
      if (first < queries) attend(piece, first, std::min(most, queries - first));
    });
    pool.for_each(heads_, 1, [&](int64_t head) {
      merge(head);
      expand_results<T>(head);
    });
  }

 private:
  // A head's row for each token, in the latents' space: first its query, and in the end its result.
  Output vectors(int64_t head) const { return {vectors_ + head * rows_.size() * stride_, latent_, stride_}; }

  Softmax result(const Piece& piece, int64_t query) const {
    return {results_ + (piece.first_result + query) * stride_, latent_};
  }

  // A row for each token, since the pass's rows of the step need not be neighbours.
  Output staging(int64_t width) const {
    static thread_local Scratch<float> scratch;
    return {scratch.reserve(rows_.size() * strip_stride(width)), width, strip_stride(width)};
  }

  template <typename T>
  void absorb_queries(int64_t head) const {
    const Output nope = staging(attention_.kv_b_proj.qk_nope_head_dim);
    for (size_t i = 0; i < rows_.size(); ++i) widen(attention_.nope_query(rows_[i], head), nope.width, nope[i]);
    multiply_strips(rows_.size(), {nope.data, nope.width, nope.stride}, key_strips<T>(attention_.kv_b_proj, head),
                    vectors(head));
  }

  // Takes so many of the piece's queries, from `first` on.
  void attend(const Piece& piece, int64_t first, int64_t queries) const {
    const Chunk& chunk = piece.chunk;
    const auto token = [&](int64_t q) { return (first + q) / heads_; };
    const auto head = [&](int64_t q) { return (first + q) % heads_; };
    const QueryStrips strips(queries, latent_ + attention_.cache.rotary_size, latent_);
    strips.set_queries(latent_, attention_.scale,
                       [&](int64_t q) { return vectors(head(q))[piece.first_token + token(q)]; });
    for (int64_t q = 0; q < queries; ++q) {
      attention_.rotate_query(chunk.first_row + token(q), head(q), strips.writer(q, attention_.scale, latent_));
    }
    for (int64_t start = piece.begin; start < piece.end; start += kKeyBlock) {
      const int64_t count = std::min<int64_t>(kKeyBlock, piece.end - start);
      const Input cached = attention_.read_cache(chunk, start, count);
      strips.attend(cached, {cached.data, latent_, cached.stride}, [&](int64_t q) {
        return std::clamp<int64_t>(chunk.first_position + token(q) + 1 - start, 0, count);
      });
    }
    strips.hand_over([&](int64_t q) { return result(piece, first + q); });
  }

  void merge(int64_t head) const {
    const Piece* first = nullptr;  // Of a chunk's pieces, into which the others are merged.
    for (const Piece& piece : pieces_) {
      if (piece.begin == 0) first = &piece;
      for (int64_t token = 0; token < piece.chunk.tokens; ++token) {
        const Softmax merged = result(*first, token * heads_ + head);
        if (&piece != first) merged.merge(result(piece, token * heads_ + head));
        if (piece.end == piece.chunk.end_position()) merged.finish(vectors(head)[piece.first_token + token], latent_);
      }
    }
  }

  template <typename T>
  void expand_results(int64_t head) const {
    const Output values = staging(attention_.kv_b_proj.value_size);
    multiply_strips(rows_.size(), {vectors(head).data, latent_, stride_}, value_strips<T>(attention_.kv_b_proj, head),
                    values);
    for (size_t i = 0; i < rows_.size(); ++i)
      widen(values[i], values.width, attention_.y[rows_[i]] + head * values.width);
  }

  const LatentAttention& attention_;
  const int64_t heads_, latent_, stride_;
  std::vector<Piece> pieces_;
  std::vector<int64_t> rows_;  // Each token's row of the step.
  float *results_, *vectors_;
};

}  // namespace

void LatentAttention::absorb(Pool& pool, const std::vector<Chunk>& chunks, int64_t shortest_piece) const {
  const int64_t most = std::max<int64_t>(1, kTaskQueries / kv_b_proj.heads);
  std::vector<Piece> waiting;
  int64_t rows = 0;
  const auto run_pass = [&] {
    const Pass pass(*this, std::exchange(waiting, {}));
    with_type(kv_b_proj.element, [&](auto type) { pass.run<decltype(type)>(pool); });
    rows = 0;
  };
  for (const Chunk& chunk : chunks) {
    for (int64_t first = 0; first < chunk.tokens; first += most) {
      const Chunk part = chunk.part(first, most);
      const int64_t queries = part.tokens * kv_b_proj.heads;
      // Pieces grow along the context, so even a very long one has few.
      for (int64_t begin = 0, end; begin < part.end_position(); begin = end, rows += queries) {
        end = begin + std::max(shortest_piece, round_up(begin / 4, kKeyBlock));
        waiting.push_back({part, begin, std::min(end, part.end_position())});
      }
      if ((rows += queries) >= kPassRows) run_pass();
    }
  }
  if (rows > 0) run_pass();
}

}  // namespace NYBBLE_ISA
