#include "bindings/arguments.h"

#include <cmath>
#include <stdexcept>
#include <string>

namespace NYBBLE_ISA {
namespace {

constexpr int64_t kMostElements = int64_t{1} << 48;  // More than can be addressed.

Element element_of(const Array& array, const char* name) {
  using Code = nanobind::dlpack::dtype_code;
  const auto is_short = [&](Code code) {
    return array.dtype() == nanobind::dlpack::dtype{static_cast<uint8_t>(code), 16, 1};
  };
  if (array.dtype() == nanobind::dtype<float>()) return Element::kFloat32;
  require(is_short(Code::Float) || is_short(Code::Bfloat), name, "is not float32, float16 or bfloat16");
  return is_short(Code::Float) ? Element::kFloat16 : Element::kBFloat16;
}

const Extent* find_overlap(const Extent& extent, const std::vector<Extent>& others) {
  for (const Extent& other : others) {
    if (extent.overlaps(other)) return &other;
  }
  return nullptr;
}

}  // namespace

void require(bool condition, const char* name, const char* problem) {
  if (!condition) throw std::invalid_argument(std::string(name) + " " + problem);
}

void require_size(int64_t size, const char* name, int64_t least) {
  require(size >= least && size <= kLargestSize, name, "is out of range");
}

void require_positive(float value, const char* name) {
  require(value > 0 && std::isnormal(value), name, "is not positive and finite");
}

void Arguments::lay_out(const Array& array, const char* name, Shape shape, bool rows_apart, Use use) {
  require(array.ndim() == shape.size(), name, "has the wrong number of dimensions");
  int64_t elements = 1;  // From the first to the last, in the axes so far.
  for (size_t axis = shape.size(); axis-- > 0;) {
    const int64_t wanted = shape.begin()[axis], size = array.shape(axis), stride = array.stride(axis);
    require(size > 0, name, "is empty");
    require(wanted == kAny || wanted == size, name, "has the wrong shape");
    require(size <= (wanted == kAny ? kLargestSize : kMostElements) && size <= kMostElements / elements, name,
            "is too large");
    if (size == 1) continue;
    if (axis == 0 && rows_apart) {
      require(stride >= 0 && stride <= kLargestSize, name, "has a stride that is out of range");
      require(use == Use::kRead || stride >= elements, name, "has rows that overlap");
    } else {
      require(stride == elements, name, "is not contiguous");
    }
    elements += (size - 1) * stride;
  }
  require(reinterpret_cast<uintptr_t>(array.data()) % array.itemsize() == 0, name, "is not aligned");
  occupy(name, array.data(), elements * array.itemsize(), use);
}

void Arguments::occupy(const char* name, const void* data, int64_t bytes, Use use) {
  const auto begin = reinterpret_cast<uintptr_t>(data);
  const Extent extent{name, begin, begin + bytes};
  const Extent* other = find_overlap(extent, written_);
  if (other == nullptr && use == Use::kWritten) other = find_overlap(extent, read_);
  if (other != nullptr) throw std::invalid_argument(std::string(name) + " overlaps " + other->name);
  (use == Use::kWritten ? written_ : read_).push_back(extent);
}

bool Arguments::has_indices_in(const std::vector<Extent>& extents) const {
  for (const Extent& extent : indices_) {
    if (find_overlap(extent, extents) != nullptr) return true;
  }
  return false;
}

Input Arguments::like(const Array& array, const char* name, const Array& model) {
  return rows<const float>(array, name, model.shape(0), model.shape(1));
}

Element Arguments::floats(const Array& array, const char* name, Shape shape, Use use) {
  const Element element = element_of(array, name);
  lay_out(array, name, shape, false, use);
  return element;
}

Table Arguments::table(const Array& array, const char* name) {
  const Element element = floats(array, name, {kAny, kAny});
  return {array.data(), element, static_cast<int64_t>(array.shape(0)), static_cast<int64_t>(array.shape(1))};
}

Cache Arguments::cache(const Array& keys, const Array& values, const MaybeArray& scales, Use use) {
  if (scales) return coded_cache(keys, values, *scales, use);
  const Element element = floats(keys, "cached_keys", {kAny, kAny, kAny, kAny}, use);
  const int64_t blocks = keys.shape(0), heads = keys.shape(1), head_size = keys.shape(2), block_size = keys.shape(3);
  require(floats(values, "cached_values", {blocks, heads, block_size, head_size}, use) == element, "cached_values",
          "differ from cached_keys in type");
  return {keys.data(), values.data(), element, nullptr, 0, blocks, heads, head_size, block_size};
}

Cache Arguments::coded_cache(const Array& keys, const Array& values, const Array& scales, Use use) {
  const bool has_bytes = keys.dtype() == nanobind::dtype<int8_t>();
  require(has_bytes || keys.dtype() == nanobind::dtype<int16_t>(), "cached_keys",
          "have scales, but are not int8 or int16");
  lay_out(keys, "cached_keys", {kAny, kAny, kAny, kAny, 2}, false, use);
  const int64_t blocks = keys.shape(0), heads = keys.shape(1), head_size = 2 * keys.shape(2),
                block_size = keys.shape(3);
  // Unlike 16-bit keys, 8-bit ones are bounded only one by one. This many cannot overflow a product with a query.
  require(!has_bytes || head_size <= 1 << 16, "the head size", "is too large");
  require(values.dtype() == keys.dtype(), "cached_values", "differ from cached_keys in type");
  lay_out(values, "cached_values", {blocks, heads, (block_size + 1) / 2, head_size, 2}, false, use);
  require(scales.dtype() == nanobind::dtype<float>(), "cached_scales", "has the wrong type");
  lay_out(scales, "cached_scales", {blocks, heads, 2, block_size}, false, use);
  auto* const factors = static_cast<float*>(scales.data());
  return {keys.data(), values.data(), {}, factors, has_bytes ? 8 : 16, blocks, heads, head_size, block_size};
}

LatentCache Arguments::latent_cache(const Array& rotary_keys, const Array& latents) {
  const Element element = floats(rotary_keys, "cached_keys", {kAny, kAny, kAny}, Use::kWritten);
  const int64_t blocks = rotary_keys.shape(0), block_size = rotary_keys.shape(1), rotary_size = rotary_keys.shape(2);
  require(floats(latents, "cached_values", {blocks, block_size, kAny}, Use::kWritten) == element, "cached_values",
          "differ from cached_keys in type");
  const int64_t latent_size = latents.shape(2);
  return {rotary_keys.data(), latents.data(), element, blocks, block_size, rotary_size, latent_size};
}

void Arguments::weight(const PackedWeight& weight) {
  occupy("the weight", weight.panels, panel_count(weight.outputs) * weight.panel_bytes, Use::kRead);
  if (weight.bias != nullptr) occupy("the bias", weight.bias, weight.outputs * sizeof(float), Use::kRead);
}

Head Arguments::head(const HeadWeight& given, int64_t inputs, int64_t outputs) {
  if (const auto* table = std::get_if<Array>(&given)) {
    return Table{table->data(), floats(*table, "weight", {outputs, inputs}), outputs, inputs};
  }
  const auto& packed = std::get<PackedWeight>(given);
  require(packed.inputs == inputs && packed.outputs == outputs, "weight", "has the wrong shape");
  require(packed.dequantize != nullptr && packed.bias == nullptr, "weight", "is not quantized, or has a bias");
  weight(packed);
  return packed;
}

void Arguments::kv_b_proj(const KvBProj& kv_b_proj) {
  with_type(kv_b_proj.element, [&](auto type) {
    const auto bytes = [&](int64_t inputs, int64_t outputs) {
      return kv_b_proj.heads * panel_count(outputs) * inputs * panel_width() * sizeof type;
    };
    occupy("the key weight", kv_b_proj.keys, bytes(kv_b_proj.qk_nope_head_dim, kv_b_proj.latent_size), Use::kRead);
    occupy("the value weight", kv_b_proj.values, bytes(kv_b_proj.latent_size, kv_b_proj.value_size), Use::kRead);
  });
}

const int32_t* Arguments::indices(const Array& array, const char* name, int64_t count, Bounds bounds) {
  const auto* found = data<const int32_t>(array, name, {count});
  checks_.push_back([=](int64_t) { check_indices(found, count, bounds); });
  return found;
}

const int32_t* Arguments::index_a_row(const Array& array, const char* name, int64_t rows, Bounds bounds) {
  const auto* found = data<const int32_t>(array, name, {rows});
  checks_.push_back([=](int64_t live_rows) { check_indices(found, live_rows, bounds); });
  return found;
}

Rows<const int32_t> Arguments::rows_of_indices(const Array& array, const char* name, int64_t count, Bounds bounds) {
  const auto found = rows<const int32_t>(array, name, count);
  checks_.push_back([=](int64_t live_rows) {
    for (int64_t row = 0; row < live_rows; ++row) check_indices(found[row], found.width, bounds);
  });
  return found;
}

Sequences Arguments::sequences(const Array& query_lengths, const Array& context_lengths, const Array& block_tables,
                               int64_t num_kv_blocks, int64_t block_size) {
  const auto tables = rows<const int32_t>(block_tables, "block_tables");
  const int64_t count = block_tables.shape(0);
  const Sequences found{data<const int32_t>(query_lengths, "query_lengths", {count}),
                        data<const int32_t>(context_lengths, "context_lengths", {count}), tables, count};
  checks_.push_back([=](int64_t live_rows) { check_sequences(live_rows, found, num_kv_blocks, block_size); });
  return found;
}

StateSlots Arguments::state_slots(const Array& query_lengths, const Array& reads, const Array& writes, int64_t rows,
                                  int64_t slots) {
  const auto* lengths = data<const int32_t>(query_lengths, "query_lengths", {kAny});
  const int64_t count = query_lengths.size();
  const StateSlots found{lengths, data<const int32_t>(reads, "state_reads", {count}),
                         data<const int32_t>(writes, "state_writes", {rows}), count};
  checks_.push_back([=](int64_t live_rows) { check_state_slots(live_rows, found, slots); });
  return found;
}

Segments Arguments::segments(const Array& lengths) {
  const Segments found{data<const int32_t>(lengths, "lengths", {kAny}), static_cast<int64_t>(lengths.size())};
  checks_.push_back([=](int64_t live_rows) { check_segments(live_rows, found); });
  return found;
}

}  // namespace NYBBLE_ISA
