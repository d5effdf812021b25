// Checks the arguments of attention, and of RoPE and the KV cache write before it.

#include "bindings/bindings.h"

namespace NYBBLE_ISA {
namespace checked {

Output query_heads(Arguments& arguments, const Array& y, const Cache& cache) {
  const auto output = arguments.rows<float>(y, "y");
  require(output.width % (cache.heads * cache.head_size) == 0, "y", "is not whole groups of heads");
  return output;
}

Bounds cache_slots(int64_t blocks, int64_t block_size) { return {"cache slot", 0, blocks * block_size}; }

Input rotary_angles(Arguments& arguments, const Array& cos_sin, int64_t rows, int64_t head_size) {
  const auto angles = arguments.rows<const float>(cos_sin, "cos_sin", rows);
  require(angles.width % 2 == 0 && angles.width <= head_size, "cos_sin", "is not pairs of a head's values");
  return angles;
}

int64_t window_size(std::optional<int64_t> window) {
  require(!window || *window > 0, "window", "is not positive");
  return std::min<int64_t>(window.value_or(INT32_MAX), INT32_MAX);
}

// A position only scales an angle, so any is sound.
void compute_cos_sin(Kernels& kernels, Array positions, Array axes, Array frequencies, float scale, Array y) {
  Arguments arguments;
  const auto* rates = arguments.data<const float>(frequencies, "frequencies", {kAny});
  const auto output = arguments.rows<float>(y, "y", kAny, 2 * frequencies.size());
  const auto places = arguments.rows<const int32_t>(positions, "positions", y.shape(0));
  kernels.submit(arguments, y, NYBBLE_ISA::compute_cos_sin, places,
                 arguments.indices(axes, "axes", output.width / 2, {"axis", 0, places.width}), rates, scale, output);
}

void apply_rope(Kernels& kernels, Array x, Array cos_sin, int64_t head_size, Array y) {
  Arguments arguments;
  const auto output = arguments.rows<float>(y, "y");
  require(head_size > 0 && output.width % head_size == 0, "head_size", "does not divide a row");
  kernels.submit(arguments, y, NYBBLE_ISA::apply_rope, arguments.like(x, "x", y),
                 rotary_angles(arguments, cos_sin, y.shape(0), head_size), head_size, output);
}

void apply_rope_and_cache(Kernels& kernels, Array queries, Array keys, Array values, Array cos_sin, Array slots,
                          Array cached_keys, Array cached_values, MaybeArray cached_scales, Array y) {
  Arguments arguments;
  const Cache cache = arguments.cache(cached_keys, cached_values, cached_scales, Use::kWritten);
  const auto output = query_heads(arguments, y, cache);
  const int64_t rows = y.shape(0), width = cache.heads * cache.head_size;
  require(cache.head_size % 2 == 0, "the head size", "is odd");
  const auto angles = rotary_angles(arguments, cos_sin, rows, cache.head_size);
  kernels.submit(arguments, y, NYBBLE_ISA::apply_rope_and_cache, arguments.like(queries, "queries", y),
                 arguments.rows<const float>(keys, "keys", rows, width),
                 arguments.rows<const float>(values, "values", rows, width), angles,
                 arguments.index_a_row(slots, "slots", rows, cache_slots(cache.blocks, cache.block_size)), cache,
                 output);
}

void paged_attention(Kernels& kernels, Array queries, Array cached_keys, Array cached_values, MaybeArray cached_scales,
                     Array query_lengths, Array context_lengths, Array block_tables, float scale,
                     std::optional<int64_t> window, std::optional<float> soft_cap, MaybeArray sinks, MaybeArray ahead,
                     Array y) {
  Arguments arguments;
  const Cache cache = arguments.cache(cached_keys, cached_values, cached_scales, Use::kRead);
  const auto output = query_heads(arguments, y, cache);
  const auto sequences =
      arguments.sequences(query_lengths, context_lengths, block_tables, cache.blocks, cache.block_size);
  if (soft_cap) require_positive(*soft_cap, "soft_cap");
  const CausalScoring scoring{
      scale, window_size(window), soft_cap,
      arguments.data_or_null<float>(sinks, "sinks", output.width / cache.head_size),
      ahead ? arguments.index_a_row(*ahead, "ahead", y.shape(0), {"tokens ahead", 0, kLargestSize}) : nullptr};
  kernels.submit(arguments, y, NYBBLE_ISA::paged_attention, arguments.like(queries, "queries", y), cache, sequences,
                 scoring, output);
}

KvBProj kv_b_proj_of(Array keys, Array values, int64_t value_size, bool interleaved) {
  Arguments arguments;
  require_size(value_size, "value_size");
  const int64_t width = panel_width();
  const Element element = arguments.floats(values, "the value weight", {kAny, panel_count(value_size), kAny, width});
  const int64_t heads = values.shape(0), latent_size = values.shape(2);
  require(arguments.floats(keys, "the key weight", {heads, panel_count(latent_size), kAny, width}) == element,
          "the value weight", "differs from the key weight in type");
  const int64_t qk_nope_head_dim = keys.shape(2);
  return {keys.data(), values.data(), element, heads, latent_size, qk_nope_head_dim, value_size, interleaved};
}

// What dense and sparse MLA both take.
struct LatentCall {
  LatentCall(Arguments& arguments, const Array& given_queries, const Array& given_latents, const Array& rotary_keys,
             const Array& given_cos_sin, const KvBProj& weight, const Array& given_slots, const Array& cached_keys,
             const Array& cached_values, const Array& given_y)
      : kv_b_proj(weight) {
    arguments.kv_b_proj(kv_b_proj);
    cache = arguments.latent_cache(cached_keys, cached_values);
    require(cache.latent_size == kv_b_proj.latent_size, "the cache", "does not fit the kv_b_proj");
    require(cache.rotary_size % 2 == 0, "the rotary size", "is odd");
    y = arguments.rows<float>(given_y, "y", kAny, kv_b_proj.heads * kv_b_proj.value_size);
    const int64_t rows = given_y.shape(0), width = kv_b_proj.heads * (kv_b_proj.qk_nope_head_dim + cache.rotary_size);
    queries = arguments.rows<const float>(given_queries, "queries", rows, width);
    cos_sin = arguments.rows<const float>(given_cos_sin, "cos_sin", rows, cache.rotary_size);
    latents = arguments.rows<const float>(given_latents, "latents", rows, cache.latent_size);
    keys = arguments.like(rotary_keys, "rotary_keys", given_cos_sin);
    slots = arguments.index_a_row(given_slots, "slots", rows, cache_slots(cache.blocks, cache.block_size));
  }

  // Submitted together with attention, so that the cache is not written until all arguments are known to be sound.
  void write_cache(Pool& pool, int64_t rows) const {
    cache_latents(pool, rows, latents, keys, cos_sin, kv_b_proj.interleaved, slots, cache);
  }

  KvBProj kv_b_proj;
  LatentCache cache;
  Input queries, latents, keys, cos_sin;
  const int32_t* slots;
  Output y;
};

void latent_attention(Kernels& kernels, Array queries, Array latents, Array rotary_keys, Array cos_sin,
                      const KvBProj& kv_b_proj, Array slots, Array cached_keys, Array cached_values,
                      Array query_lengths, Array context_lengths, Array block_tables, float scale, Array y) {
  Arguments arguments;
  const LatentCall call(arguments, queries, latents, rotary_keys, cos_sin, kv_b_proj, slots, cached_keys, cached_values,
                        y);
  const auto sequences =
      arguments.sequences(query_lengths, context_lengths, block_tables, call.cache.blocks, call.cache.block_size);
  kernels.submit(arguments, y, [=](Pool& pool, int64_t rows) {
    call.write_cache(pool, rows);
    NYBBLE_ISA::latent_attention(pool, rows, call.queries, call.cos_sin, call.kv_b_proj, call.cache, sequences, scale,
                                 call.y);
  });
}

void sparse_latent_attention(Kernels& kernels, Array queries, Array latents, Array rotary_keys, Array cos_sin,
                             const KvBProj& kv_b_proj, Array slots, Array cached_keys, Array cached_values,
                             Array chosen, float scale, Array y) {
  Arguments arguments;
  const LatentCall call(arguments, queries, latents, rotary_keys, cos_sin, kv_b_proj, slots, cached_keys, cached_values,
                        y);
  const Bounds bounds{"chosen slot", kNoSlot, call.cache.blocks * call.cache.block_size};
  const auto choices = arguments.rows_of_indices(chosen, "chosen", y.shape(0), bounds);
  kernels.submit(arguments, y, [=](Pool& pool, int64_t rows) {
    call.write_cache(pool, rows);
    NYBBLE_ISA::sparse_latent_attention(pool, rows, call.queries, call.cos_sin, call.kv_b_proj, call.cache, choices,
                                        scale, call.y);
  });
}

void select_tokens(Kernels& kernels, Array queries, Array keys, Array weights, Array cos_sin, bool interleaved,
                   Array slots, Array cached_keys, Array query_lengths, Array context_lengths, Array block_tables,
                   Array chosen) {
  Arguments arguments;
  const Element element = arguments.floats(cached_keys, "cached_keys", {kAny, kAny, kAny}, Use::kWritten);
  const int64_t blocks = cached_keys.shape(0), block_size = cached_keys.shape(1), size = cached_keys.shape(2);
  require(blocks * block_size <= INT32_MAX, "cached_keys", "has too many slots");
  const auto output = arguments.rows<int32_t>(chosen, "chosen");
  const int64_t rows = chosen.shape(0);
  const auto factors = arguments.rows<const float>(weights, "weights", rows);
  const auto angles = arguments.rows<const float>(cos_sin, "cos_sin", rows);
  require(angles.width % 2 == 0 && angles.width <= size, "cos_sin", "is not pairs of a head's values");
  kernels.submit(arguments, chosen, NYBBLE_ISA::select_tokens,
                 arguments.rows<const float>(queries, "queries", rows, factors.width * size),
                 arguments.rows<const float>(keys, "keys", rows, size), factors, angles,
                 arguments.index_a_row(slots, "slots", rows, cache_slots(blocks, block_size)),
                 Indexer{cached_keys.data(), element, block_size, size, interleaved},
                 arguments.sequences(query_lengths, context_lengths, block_tables, blocks, block_size), output);
}

void segment_attention(Kernels& kernels, Array queries, Array keys, Array values, MaybeArray cos_sin, Array lengths,
                       int64_t head_size, float scale, std::optional<int64_t> window, MaybeArray bias, bool exact,
                       Array y) {
  Arguments arguments;
  const auto output = arguments.rows<float>(y, "y");
  require(head_size > 0 && output.width % head_size == 0, "head_size", "does not divide a row");
  require(!cos_sin || head_size % 2 == 0, "head_size", "is odd");
  std::optional<Input> angles;
  if (cos_sin) angles = arguments.rows<const float>(*cos_sin, "cos_sin", y.shape(0), head_size);
  const auto key_heads = arguments.rows<const float>(keys, "keys", y.shape(0));
  require(key_heads.width % head_size == 0 && output.width % key_heads.width == 0, "keys",
          "are not a head for each group of query heads");
  SegmentScoring scoring{scale, window_size(window), std::nullopt};
  if (bias) scoring.bias = arguments.rows<const float>(*bias, "bias", output.width / head_size);
  require(!bias || scoring.bias->width % 2 == 1, "bias", "has no middle column");
  kernels.submit(arguments, y, NYBBLE_ISA::segment_attention, arguments.like(queries, "queries", y), key_heads,
                 arguments.like(values, "values", keys), angles, arguments.segments(lengths), head_size, scoring, exact,
                 output);
}

}  // namespace checked

void bind_attention(nanobind::module_& module, nanobind::class_<Kernels>& kernels) {
  using nanobind::arg;
  nanobind::class_<KvBProj>(module, "KvBProj").def(nanobind::new_(&checked::kv_b_proj_of));
  kernels.def("compute_cos_sin", &checked::compute_cos_sin)
      .def("apply_rope", &checked::apply_rope)
      .def("apply_rope_and_cache", &checked::apply_rope_and_cache, arg(), arg(), arg(), arg(), arg(), arg(), arg(),
           arg().none(), arg())
      .def("paged_attention", &checked::paged_attention, arg(), arg(), arg(), arg().none(), arg(), arg(), arg(), arg(),
           arg().none(), arg().none(), arg().none(), arg().none(), arg())
      .def("latent_attention", &checked::latent_attention)
      .def("sparse_latent_attention", &checked::sparse_latent_attention)
      .def("select_tokens", &checked::select_tokens)
      .def("segment_attention", &checked::segment_attention, arg(), arg(), arg(), arg().none(), arg(), arg(), arg(),
           arg().none(), arg().none(), arg(), arg());
}

}  // namespace NYBBLE_ISA
