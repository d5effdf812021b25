// The lightning indexer of DeepSeek Sparse Attention (DSA; DeepSeek-V3.2), which chooses the positions that a token
// attends to. A score is summed within one task and in a fixed order, so no choice depends on the rest of the step.

#include "attention/chunks.h"
#include "attention/rope.h"
#include "kernels.h"
#include "matmul/strip.h"
#include "runtime/scratch.h"

namespace NYBBLE_ISA {
namespace {

constexpr int64_t kPassScores = 1 << 22;  // Bounds the working memory.
constexpr int64_t kTaskPositions = 1024;
constexpr int64_t kKeysAtOnce = 4 * kStripRows;
constexpr int kDigitBits = 12;

// An integer that orders as the score does. NaN is the largest, as infinity is, and the two zeros are equal.
uint32_t rank_of(float score) {
  score = (std::isnan(score) ? INFINITY : score) + 0.0f;
  const auto bits = read<uint32_t>(&score);
  return bits ^ (-(bits >> 31) | 0x80000000);
}

// The k-th largest rank, and how many of the best k equal it. A histogram of the leading digit finds its bucket, as in
// radix select, and quickselect then needs to look only there.
std::pair<uint32_t, int64_t> kth_largest(const uint32_t* ranks, int64_t count, int64_t k) {
  constexpr int kShift = 32 - kDigitBits;
  uint32_t counts[1 << kDigitBits] = {}, digit = (1 << kDigitBits) - 1;
  for (int64_t i = 0; i < count; ++i) ++counts[ranks[i] >> kShift];
  while (counts[digit] < k) k -= counts[digit--];
  static thread_local Scratch<uint32_t> scratch;
  uint32_t* const bucket = scratch.reserve(counts[digit]);
  uint32_t* const end = std::copy_if(ranks, ranks + count, bucket, [=](uint32_t x) { return x >> kShift == digit; });
  std::nth_element(bucket, bucket + k - 1, end, std::greater());
  const uint32_t bar = bucket[k - 1];
  return {bar, std::count(bucket, bucket + k, bar)};
}

// One token, which sees `positions`, its own included.
struct Token {
  const int32_t* block_table;
  int64_t row, positions;
  int64_t first_score;  // Within its pass.
};

struct Selection {
  Input queries, weights, cos_sin;
  Indexer indexer;
  Rows<int32_t> chosen;

  int32_t slot(const Token& token, uint32_t position) const {
    const uint32_t size = indexer.block_size;
    return token.block_table[position / size] * size + position % size;
  }

  // Calls write(dimension, value) for a head of a query or for a key. RoPE applies to its first values.
  template <typename Write>
  void rotate(const float* head, int64_t row, const Write& write) const {
    apply_rope(head, cos_sin[row], cos_sin.width / 2, write, indexer.interleaved);
    for (int64_t i = cos_sin.width; i < indexer.head_size; ++i) write(i, head[i]);
  }

  // A vector's lanes are heads. Those past the last have a query and a weight of zero.
  template <typename T>
  void score(const Token& token, int64_t begin, int64_t end, uint32_t* ranks) const {
    const int64_t size = indexer.head_size, heads = weights.width, lanes = round_up(heads, kSpan);
    const int64_t stride = round_up(size, kLanes) + kLanes;
    static thread_local Scratch<float> scratch;
    const auto [strips, factors, keys, products] =
        scratch.reserve_parts({lanes * size, lanes, kKeysAtOnce * stride, kKeysAtOnce * lanes});
    std::fill_n(strips, lanes * size, 0.0f);
    std::fill(std::copy_n(weights[token.row], heads, factors), factors + lanes, 0.0f);
    for (int64_t head = 0; head < heads; ++head) {
      float* const column = strips + head / kSpan * size * kSpan + head % kSpan;
      rotate(queries[token.row] + head * size, token.row, [=](int64_t i, float value) { column[i * kSpan] = value; });
    }
    for (int64_t start = begin; start < end; start += kKeysAtOnce) {
      const int64_t count = std::min(kKeysAtOnce, end - start);
      for (int64_t i = 0; i < count; ++i) {
        widen(static_cast<const T*>(indexer.keys) + slot(token, start + i) * size, size, keys + i * stride);
      }
      for (int64_t head = 0; head < lanes; head += kSpan) {
        multiply_strip(count, Input{keys, size, stride}, dense_strip(strips + head * size), false,
                       {products + head, kSpan, lanes});
      }
      for (int64_t i = 0; i < count; ++i) {
        Floats sums = {};
        for (int64_t head = 0; head < heads; head += kLanes) {
          sums = multiply_add(max(Floats{}, load(products + i * lanes + head)), load(factors + head), sums);
        }
        ranks[start + i] = rank_of(sum_of(sums));
      }
    }
  }

  void choose_all(const Token& token) const {
    for (int64_t i = 0; i < chosen.width; ++i) chosen[token.row][i] = i < token.positions ? slot(token, i) : kNoSlot;
  }

  void choose_best(const Token& token, const uint32_t* ranks) const {
    auto [bar, ties] = kth_largest(ranks, token.positions, chosen.width);
    int32_t* next = chosen[token.row];
    for (int64_t i = 0; i < token.positions; ++i) {
      if (ranks[i] > bar || (ranks[i] == bar && ties-- > 0)) *next++ = slot(token, i);
    }
  }

  // Scores the tokens' contexts in pieces, so that even one token's is shared among threads, and then chooses.
  template <typename T>
  void run_pass(Pool& pool, const std::vector<Token>& tokens, int64_t scores) const {
    static thread_local Scratch<uint32_t> scratch;
    uint32_t* const ranks = scratch.reserve(scores);
    std::vector<std::pair<const Token*, int64_t>> pieces;
    for (const Token& token : tokens) {
      for (int64_t begin = 0; begin < token.positions; begin += kTaskPositions) pieces.emplace_back(&token, begin);
    }
    pool.for_each(pieces.size(), 1, [&](int64_t i) {
      const auto [token, begin] = pieces[i];
      score<T>(*token, begin, std::min(begin + kTaskPositions, token->positions), ranks + token->first_score);
    });
    pool.for_each(tokens.size(), 1, [&](int64_t i) { choose_best(tokens[i], ranks + tokens[i].first_score); });
  }
};

}  // namespace

void select_tokens(Pool& pool, int64_t rows, Input queries, Input keys, Input weights, Input cos_sin,
                   const int32_t* slots, Indexer indexer, Sequences sequences, Rows<int32_t> chosen) {
  const Selection selection{queries, weights, cos_sin, indexer, chosen};
  std::vector<Token> tokens;
  for_each_chunk(rows, sequences, [&](const Chunk& chunk) {
    for (int64_t i = 0; i < chunk.tokens; ++i) {
      tokens.push_back({chunk.block_table, chunk.first_row + i, chunk.first_position + i + 1, 0});
    }
  });
  with_type(indexer.element, [&](auto type) {
    using T = decltype(type);
    pool.for_each(rows, divide_up(kSerialValues, chosen.width), [&](int64_t row) {
      T* const key = static_cast<T*>(indexer.keys) + slots[row] * indexer.head_size;
      selection.rotate(keys[row], row, [=](int64_t i, float value) { narrow(value, key + i); });
      if (tokens[row].positions <= chosen.width) selection.choose_all(tokens[row]);
    });
    std::vector<Token> waiting;
    int64_t scores = 0;
    for (Token token : tokens) {
      if (token.positions <= chosen.width) continue;
      token.first_score = std::exchange(scores, scores + token.positions);
      waiting.push_back(token);
      if (scores >= kPassScores) selection.run_pass<T>(pool, std::exchange(waiting, {}), std::exchange(scores, 0));
    }
    selection.run_pass<T>(pool, waiting, scores);
  });
}

}  // namespace NYBBLE_ISA
