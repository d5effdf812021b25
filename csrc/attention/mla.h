// What the two forms of MLA share. mla.cpp chooses between them.
#pragma once

#include <vector>

#include "attention/chunks.h"
#include "attention/query_strips.h"
#include "attention/rope.h"
#include "kernels.h"
#include "matmul/strip.h"

namespace NYBBLE_ISA {

struct LatentAttention {
  Input queries, cos_sin;
  KvBProj kv_b_proj;
  LatentCache cache;
  float scale;
  Output y;

  const float* nope_query(int64_t row, int64_t head) const {
    return queries[row] + head * (kv_b_proj.qk_nope_head_dim + cache.rotary_size);
  }

  // Calls write(dimension, value) for the rotary part of a query, after RoPE.
  template <typename Write>
  void rotate_query(int64_t row, int64_t head, const Write& write) const {
    const float* rotary = nope_query(row, head) + kv_b_proj.qk_nope_head_dim;
    apply_rope(rotary, cos_sin[row], cache.rotary_size / 2, write, kv_b_proj.interleaved);
  }

  // Widens `count` positions to rows of a latent and then a rotary key, in the calling thread's own memory.
  Input read_cache(const Chunk& chunk, int64_t start, int64_t count) const;

  // Contexts are cut into pieces at fixed positions, so a query's bits owe nothing to its step or to the threads.
  void absorb(Pool& pool, const std::vector<Chunk>& chunks, int64_t shortest_piece) const;
  void expand(Pool& pool, const std::vector<Chunk>& chunks) const;
};

// The tokens of one task in the expanded form, for which the context is expanded once.
constexpr int64_t kExpandedTokens = 2048;

// A stride that keeps rows from competing for the same few cache sets, with room for whole strips.
constexpr int64_t strip_stride(int64_t width) { return round_up(width, kSpan) + kLanes; }

// y = x weight, where the weight is [strips, x.width, kSpan]. The rows of y are written in whole strips.
template <typename T>
void multiply_strips(int64_t rows, Input x, const T* weight, Output y) {
  constexpr int kAhead = 32 * kSpan;
  for (int64_t n = 0; n < y.width; n += kSpan, weight += x.width * kSpan) {
    const Strip<T> strip{weight, weight + kLanes, kSpan, weight + kAhead, weight + kAhead + kLanes};
    multiply_strip(rows, x, strip, false, {y.data + n, kSpan, y.stride});
  }
}

template <typename T>
const T* key_strips(const KvBProj& kv_b_proj, int64_t head) {
  return static_cast<const T*>(kv_b_proj.keys) +
         head * round_up(kv_b_proj.latent_size, kSpan) * kv_b_proj.qk_nope_head_dim;
}

template <typename T>
const T* value_strips(const KvBProj& kv_b_proj, int64_t head) {
  return static_cast<const T*>(kv_b_proj.values) + head * round_up(kv_b_proj.value_size, kSpan) * kv_b_proj.latent_size;
}

}  // namespace NYBBLE_ISA
