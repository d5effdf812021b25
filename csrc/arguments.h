// Turns Python's arrays into the kernels' arguments, checking type, shape and strides on the way.
#pragma once

#include <nanobind/ndarray.h>

#include <initializer_list>
#include <optional>
#include <stdexcept>
#include <string>

#include "kernels.h"

namespace NYBBLE_ISA {

using Array = nanobind::ndarray<nanobind::device::cpu>;
using MaybeArray = std::optional<Array>;
constexpr int64_t kAny = -1;

inline void require(bool condition, const char* name, const char* problem) {
  if (!condition) throw std::invalid_argument(std::string(name) + " " + problem);
}

inline int64_t panel_count(int64_t outputs) { return (outputs + panel_width() - 1) / panel_width(); }

// Every axis after the first `loose` ones must be contiguous.
inline void check_layout(const Array& array, const char* name, std::initializer_list<int64_t> shape, size_t loose) {
  require(array.ndim() == shape.size() && array.size() > 0, name, "is empty or has the wrong number of dimensions");
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0; stride *= array.shape(axis)) {
    const int64_t wanted = shape.begin()[axis], size = array.shape(axis);
    require(wanted == kAny || wanted == size, name, "has the wrong shape");
    require(axis < loose || size == 1 || array.stride(axis) == stride, name, "is not contiguous");
  }
}

template <typename T>
T* data_of(const Array& array, const char* name, std::initializer_list<int64_t> shape, size_t loose = 0) {
  require(array.dtype() == nanobind::dtype<std::remove_const_t<T>>(), name, "has the wrong type");
  check_layout(array, name, shape, loose);
  return static_cast<T*>(array.data());
}

template <typename T>
const T* data_or_null(const MaybeArray& array, const char* name, int64_t size) {
  return array ? data_of<const T>(*array, name, {size}) : nullptr;
}

template <typename T>
Rows<T> rows_of(const Array& array, const char* name, int64_t rows = kAny, int64_t width = kAny) {
  T* data = data_of<T>(array, name, {rows, width}, 1);
  return {data, static_cast<int64_t>(array.shape(1)), array.stride(0)};
}

// These two take an array that `rows_of` has already checked as their model.
inline Input like(const Array& array, const char* name, const Array& model) {
  return rows_of<const float>(array, name, model.shape(0), model.shape(1));
}

inline const int32_t* column(const Array& array, const char* name, const Array& model) {
  return data_of<const int32_t>(array, name, {static_cast<int64_t>(model.shape(0))});
}

inline Element element_of(const Array& array, const char* name) {
  if (array.dtype() == nanobind::dtype<float>()) return Element::kFloat32;
  const auto code = static_cast<nanobind::dlpack::dtype_code>(array.dtype().code);
  const bool half = code == nanobind::dlpack::dtype_code::Float, brain = code == nanobind::dlpack::dtype_code::Bfloat;
  require(array.dtype().bits == 16 && (half || brain), name, "is not float32, float16 or bfloat16");
  return half ? Element::kFloat16 : Element::kBFloat16;
}

inline Table table_of(const Array& array, const char* name) {
  check_layout(array, name, {kAny, kAny}, 0);
  return {array.data(), element_of(array, name), static_cast<int64_t>(array.shape(0)),
          static_cast<int64_t>(array.shape(1))};
}

inline Cache cache_of(const Array& keys, const Array& values) {
  check_layout(keys, "keys", {kAny, kAny, kAny, kAny}, 0);
  const int64_t blocks = keys.shape(0), heads = keys.shape(1), head_size = keys.shape(2), block_size = keys.shape(3);
  check_layout(values, "values", {blocks, heads, block_size, head_size}, 0);
  require(keys.dtype() == values.dtype(), "values", "differ from the keys in type");
  return {keys.data(), values.data(), element_of(keys, "keys"), blocks, heads, head_size, block_size};
}

inline LatentCache latent_cache_of(const Array& rotary_keys, const Array& latents) {
  check_layout(rotary_keys, "keys", {kAny, kAny, kAny}, 0);
  const int64_t blocks = rotary_keys.shape(0), block_size = rotary_keys.shape(1), rotary_size = rotary_keys.shape(2);
  check_layout(latents, "values", {blocks, block_size, kAny}, 0);
  require(rotary_keys.dtype() == latents.dtype(), "values", "differ from the keys in type");
  const int64_t latent_size = latents.shape(2);
  return {rotary_keys.data(), latents.data(), element_of(latents, "values"), blocks, block_size,
          rotary_size,        latent_size};
}

inline Sequences sequences_of(const Array& query_lengths, const Array& context_lengths, const Array& block_tables) {
  const auto tables = rows_of<const int32_t>(block_tables, "block_tables");
  return {column(query_lengths, "query_lengths", block_tables),
          column(context_lengths, "context_lengths", block_tables), tables,
          static_cast<int64_t>(block_tables.shape(0))};
}

}  // namespace NYBBLE_ISA
