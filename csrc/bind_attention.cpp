// Checks the arguments of attention, and of the rotation and the cache write before it.

#include "bindings.h"

namespace NYBBLE_ISA {
namespace checked {

Output query_heads(const Array& y, const Cache& cache) {
  const auto output = rows_of<float>(y, "y");
  require(output.width % (cache.heads * cache.head_size) == 0, "y", "is not whole groups of heads");
  return output;
}

void compute_rotation(Kernels& kernels, Array positions, Array axes, Array frequencies, float scale, Array y) {
  const auto* rates = data_of<const float>(frequencies, "frequencies", {kAny});
  const auto output = rows_of<float>(y, "y", kAny, 2 * frequencies.size());
  kernels.submit(y, NYBBLE_ISA::compute_rotation, rows_of<const int32_t>(positions, "positions", y.shape(0)),
                 data_of<const int32_t>(axes, "axes", {output.width / 2}), rates, scale, output);
}

void rotate_and_cache(Kernels& kernels, Array queries, Array keys, Array values, Array rotation, Array slots,
                      Array cached_keys, Array cached_values, Array y) {
  const Cache cache = cache_of(cached_keys, cached_values);
  const auto output = query_heads(y, cache);
  const int64_t rows = y.shape(0), width = cache.heads * cache.head_size;
  require(cache.head_size % 2 == 0, "the head size", "is odd");
  kernels.submit(y, NYBBLE_ISA::rotate_and_cache, like(queries, "queries", y),
                 rows_of<const float>(keys, "keys", rows, width), rows_of<const float>(values, "values", rows, width),
                 rows_of<const float>(rotation, "rotation", rows, cache.head_size), column(slots, "slots", y), cache,
                 output);
}

void paged_attention(Kernels& kernels, Array queries, Array cached_keys, Array cached_values, Array query_lengths,
                     Array context_lengths, Array block_tables, float scale, std::optional<int64_t> window, Array y) {
  const Cache cache = cache_of(cached_keys, cached_values);
  const auto output = query_heads(y, cache);
  const Sequences sequences = sequences_of(query_lengths, context_lengths, block_tables);
  require(!window || *window > 0, "window", "is not positive");
  kernels.submit(y, NYBBLE_ISA::paged_attention, like(queries, "queries", y), cache, sequences, scale,
                 window.value_or(INT32_MAX), output);
}

Expansion expansion_of(Array keys, Array values, int64_t value_size, bool neighbours_turn) {
  const int64_t width = panel_width();
  check_layout(values, "the value weight", {kAny, panel_count(value_size), kAny, width}, 0);
  const int64_t heads = values.shape(0), latent_size = values.shape(2);
  check_layout(keys, "the key weight", {heads, panel_count(latent_size), kAny, width}, 0);
  require(keys.dtype() == values.dtype(), "the value weight", "differs from the key weight in type");
  const int64_t plain_size = keys.shape(2);
  return {keys.data(), values.data(),  element_of(keys, "the key weight"), heads, latent_size, plain_size,
          value_size,  neighbours_turn};
}

void latent_attention(Kernels& kernels, Array queries, Array latents, Array rotary_keys, Array rotation,
                      const Expansion& expansion, Array slots, Array cached_keys, Array cached_values,
                      Array query_lengths, Array context_lengths, Array block_tables, float scale, Array y) {
  const LatentCache cache = latent_cache_of(cached_keys, cached_values);
  require(cache.latent_size == expansion.latent_size, "the cache", "does not fit the expansion");
  require(cache.rotary_size % 2 == 0, "the rotary size", "is odd");
  const auto output = rows_of<float>(y, "y", kAny, expansion.heads * expansion.value_size);
  const int64_t rows = y.shape(0), width = expansion.heads * (expansion.plain_size + cache.rotary_size);
  const auto heads = rows_of<const float>(queries, "queries", rows, width);
  const auto turns = rows_of<const float>(rotation, "rotation", rows, cache.rotary_size);
  const Sequences sequences = sequences_of(query_lengths, context_lengths, block_tables);
  kernels.submit(y, cache_latents, rows_of<const float>(latents, "latents", rows, cache.latent_size),
                 like(rotary_keys, "rotary_keys", rotation), turns, expansion.neighbours_turn,
                 column(slots, "slots", y), cache);
  kernels.submit(y, NYBBLE_ISA::latent_attention, heads, turns, expansion, cache, sequences, scale, output);
}

void segment_attention(Kernels& kernels, Array queries, Array keys, Array values, MaybeArray rotation, Array lengths,
                       int64_t head_size, Array y) {
  const auto output = rows_of<float>(y, "y");
  require(head_size > 0 && output.width % head_size == 0, "head_size", "does not divide a row");
  require(!rotation || head_size % 2 == 0, "head_size", "is odd");
  std::optional<Input> turns;
  if (rotation) turns = rows_of<const float>(*rotation, "rotation", y.shape(0), head_size);
  const Segments segments{data_of<const int32_t>(lengths, "lengths", {kAny}), static_cast<int64_t>(lengths.size())};
  kernels.submit(y, NYBBLE_ISA::segment_attention, like(queries, "queries", y), like(keys, "keys", y),
                 like(values, "values", y), turns, segments, head_size, output);
}

}  // namespace checked

void bind_attention(nanobind::module_& module, nanobind::class_<Kernels>& kernels) {
  using nanobind::arg;
  nanobind::class_<Expansion>(module, "Expansion").def(nanobind::new_(&checked::expansion_of));
  kernels.def("compute_rotation", &checked::compute_rotation)
      .def("rotate_and_cache", &checked::rotate_and_cache)
      .def("paged_attention", &checked::paged_attention, arg(), arg(), arg(), arg(), arg(), arg(), arg(), arg().none(),
           arg())
      .def("latent_attention", &checked::latent_attention)
      .def("segment_attention", &checked::segment_attention, arg(), arg(), arg(), arg().none(), arg(), arg(), arg());
}

}  // namespace NYBBLE_ISA
