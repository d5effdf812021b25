// Multi-head latent attention (MLA; DeepSeek-V2), where keys and values are linear in one cached vector a token.
//
// The expanded form computes them, and then attends as usual. The absorbed form moves those products to the queries and
// the results, and attends to the latents themselves. That saves expanding the context, but costs more for each pair of
// a query and a key. The forms round differently, so this is the one kernel whose bits depend on a step's chunks,
// though only on those of a prompt.
//
// Sparse attention is always absorbed, since each token has its own keys. It is batch invariant.

#include "attention/mla.h"

#include "runtime/scratch.h"

namespace NYBBLE_ISA {
namespace {

constexpr int64_t kAlwaysAbsorbed = 32;  // So a token has the same bits with drafts after it as without.

// Compares the multiplications that one head takes.
bool expanding_is_faster(const Chunk& chunk, const LatentAttention& attention, int threads) {
  if (chunk.tokens <= kAlwaysAbsorbed) return false;
  // Both measured: transposing an absorbed query and its result takes as long as attending to so many positions, and
  // transposing a head's key weight as long as expanding so many.
  constexpr int kQuerySetup = 64, kWeightSetup = 32;
  const KvBProj& shape = attention.kv_b_proj;
  const double rotary = attention.cache.rotary_size, latent = shape.latent_size;
  const double head = shape.qk_nope_head_dim + shape.value_size, seen = chunk.first_position + (chunk.tokens + 1) / 2.0;
  const double absorbed = chunk.tokens * ((seen + kQuerySetup) * (2 * latent + rotary) + latent * head);
  const double expanded =
      round_up(chunk.tokens, kLanes) * seen * (head + rotary) + (chunk.end_position() + kWeightSetup) * latent * head;
  // The expanded form has only one task a head, which may leave threads idle.
  return expanded * std::max(1.0, static_cast<double>(threads) / shape.heads) < absorbed;
}

}  // namespace

Input LatentAttention::read_cache(const Chunk& chunk, int64_t start, int64_t count) const {
  const int64_t latent = cache.latent_size, rotary = cache.rotary_size, stride = strip_stride(latent + rotary);
  static thread_local Scratch<float> scratch;
  const Output rows{scratch.reserve(kKeyBlock * stride), latent + rotary, stride};
  with_type(cache.element, [&](auto type) {
    using T = decltype(type);
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t position = start + i, size = cache.block_size;
      const int64_t slot = chunk.block_table[position / size] * cache.block_size + position % size;
      widen(static_cast<const T*>(cache.latents) + slot * latent, latent, rows[i]);
      widen(static_cast<const T*>(cache.rotary_keys) + slot * rotary, rotary, rows[i] + latent);
    }
  });
  return {rows.data, rows.width, rows.stride};
}

void latent_attention(Pool& pool, int64_t rows, Input queries, Input cos_sin, KvBProj kv_b_proj, LatentCache cache,
                      Sequences sequences, float scale, Output y) {
  const LatentAttention attention{queries, cos_sin, kv_b_proj, cache, scale, y};
  std::vector<Chunk> absorbed, expanded;
  for_each_chunk(rows, sequences, [&](const Chunk& chunk) {
    const Tiling parts(chunk.tokens, kExpandedTokens);
    for (int64_t i = 0; i < parts.tiles; ++i) {
      const Chunk part = chunk.part(parts.start(i), parts.size(i));
      (expanding_is_faster(part, attention, pool.threads()) ? expanded : absorbed).push_back(part);
    }
  });
  attention.absorb(pool, absorbed, 3 * kKeyBlock);
  attention.expand(pool, expanded);
}

// A token is a sequence of its own, whose chosen slots are the block table of a cache with blocks of one position.
void sparse_latent_attention(Pool& pool, int64_t rows, Input queries, Input cos_sin, KvBProj kv_b_proj,
                             LatentCache cache, Rows<const int32_t> chosen, float scale, Output y) {
  cache.blocks *= std::exchange(cache.block_size, 1);
  std::vector<Chunk> tokens;
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t count = std::find(chosen[row], chosen[row] + chosen.width, kNoSlot) - chosen[row];
    if (count > 0) {
      tokens.push_back({chosen[row], row, 1, count - 1});
    } else {
      std::fill_n(y[row], y.width, 0.0f);
    }
  }
  LatentAttention{queries, cos_sin, kv_b_proj, cache, scale, y}.absorb(pool, tokens, 6 * kKeyBlock);
}

}  // namespace NYBBLE_ISA
