// Rotary position embedding (RoPE; Su et al., 2021), alone or fused with the write to the KV cache.

#include "attention/rope.h"

#include "attention/kv_cache.h"
#include "attention/write_positions.h"
#include "kernels.h"
#include "runtime/scratch.h"
#include "simd/vector.h"

namespace NYBBLE_ISA {
namespace {

constexpr int64_t kSerialRows = 4;

void rotate_heads(const float* x, int64_t width, int64_t head_size, const float* cos_sin, int64_t rotary_size,
                  float* y) {
  for (const float* const end = x + width; x < end; x += head_size, y += head_size) {
    rotate(x, cos_sin, rotary_size / 2, y);
    std::copy(x + rotary_size, x + head_size, y + rotary_size);
  }
}

}  // namespace

void compute_cos_sin(Pool& pool, int64_t rows, Rows<const int32_t> positions, const int32_t* axes,
                     const float* frequencies, float scale, Output cos_sin) {
  const int64_t half = cos_sin.width / 2;
  pool.for_each(rows, kSerialRows, [&](int64_t row) {
    for (int64_t i = 0; i < half; ++i) {
      const float angle = positions[row][axes[i]] * frequencies[i];
      cos_sin[row][i] = std::cos(angle) * scale;
      cos_sin[row][half + i] = std::sin(angle) * scale;
    }
  });
}

void apply_rope(Pool& pool, int64_t rows, Input x, Input cos_sin, int64_t head_size, Output y) {
  pool.for_each(rows, kSerialRows,
                [&](int64_t row) { rotate_heads(x[row], x.width, head_size, cos_sin[row], cos_sin.width, y[row]); });
}

void apply_rope_and_cache(Pool& pool, int64_t rows, Input queries, Input keys, Input values, Input cos_sin,
                          const int32_t* slots, Cache cache, Output rotated_queries) {
  const int64_t size = cache.head_size, block_size = cache.block_size;
  with_cached_type(cache, [&](auto type) {
    using T = decltype(type);
    pool.for_each(rows, kSerialRows, [&](int64_t row) {
      rotate_heads(queries[row], queries.width, size, cos_sin[row], cos_sin.width, rotated_queries[row]);
      static thread_local Scratch<float> scratch;
      float* const key = scratch.reserve(size);
      for (int64_t head = 0; head < cache.heads; ++head) {
        rotate_heads(keys[row] + head * size, size, size, cos_sin[row], cos_sin.width, key);
        const auto page = Page<T>::of(cache, slots[row] / block_size, head);
        write_positions(1, {key, size, size}, {values[row] + head * size, size, size}, page, slots[row] % block_size);
      }
    });
  });
}

void cache_latents(Pool& pool, int64_t rows, Input latents, Input rotary_keys, Input cos_sin, bool interleaved,
                   const int32_t* slots, LatentCache cache) {
  with_type(cache.element, [&](auto type) {
    using T = decltype(type);
    pool.for_each(rows, kSerialRows, [&](int64_t row) {
      T* key = static_cast<T*>(cache.rotary_keys) + slots[row] * cache.rotary_size;
      const auto write = [=](int64_t i, float value) { narrow(value, key + i); };
      apply_rope(rotary_keys[row], cos_sin[row], cache.rotary_size / 2, write, interleaved);
      cache_value(latents[row], cache.latent_size, static_cast<T*>(cache.latents) + slots[row] * cache.latent_size,
                  key);
    });
  });
}

}  // namespace NYBBLE_ISA
