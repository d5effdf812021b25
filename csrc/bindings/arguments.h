// Turns Python's arrays into the kernels' arguments, checking type, shape, strides, alignment and overlap on the way.
#pragma once

#include <nanobind/ndarray.h>

#include <functional>
#include <initializer_list>
#include <optional>
#include <vector>

#include "bindings/indices.h"
#include "kernels.h"

namespace NYBBLE_ISA {

using Array = nanobind::ndarray<nanobind::device::cpu>;
using MaybeArray = std::optional<Array>;
using HeadWeight = std::variant<Array, PackedWeight>;
using Shape = std::initializer_list<int64_t>;
constexpr int64_t kAny = -1;
// Of any size that a caller chooses. So an index fits 32 bits, and a product of two sizes fits 64.
constexpr int64_t kLargestSize = 1 << 30;

// These throw std::invalid_argument.
void require(bool condition, const char* name, const char* problem);
void require_size(int64_t size, const char* name, int64_t least = 1);
void require_positive(float value, const char* name);

inline int64_t panel_count(int64_t outputs) { return (outputs + panel_width() - 1) / panel_width(); }

// The addresses from an argument's first byte to its last, with any gaps between its rows.
struct Extent {
  const char* name;
  uintptr_t begin, end;
  bool overlaps(const Extent& other) const { return begin < other.end && other.begin < end; }
};

// Of the indices that so many rows use. It can be made only when their values are final, which on a tape is at replay.
using Check = std::function<void(int64_t rows)>;

enum class Use { kRead, kWritten };

// The arguments of one call. An array is taken as read if its type is const, and otherwise as written. One that is
// written may overlap no other.
class Arguments {
 public:
  template <typename T>
  T* data(const Array& array, const char* name, Shape shape) {
    return take<T>(array, name, shape, false);
  }

  template <typename T>
  const T* data_or_null(const MaybeArray& array, const char* name, int64_t size) {
    return array ? data<const T>(*array, name, {size}) : nullptr;
  }

  template <typename T>
  Rows<T> rows(const Array& array, const char* name, int64_t rows = kAny, int64_t width = kAny) {
    T* data = take<T>(array, name, {rows, width}, true);
    const int64_t found = array.shape(1);
    return {data, found, array.shape(0) == 1 ? found : array.stride(0)};  // A lone row may claim any stride.
  }

  // `model` has been taken already.
  Input like(const Array& array, const char* name, const Array& model);

  // A contiguous array of any float type.
  Element floats(const Array& array, const char* name, Shape shape, Use use = Use::kRead);
  Table table(const Array& array, const char* name);
  Cache cache(const Array& keys, const Array& values, const MaybeArray& scales, Use use);
  LatentCache latent_cache(const Array& rotary_keys, const Array& latents);
  void weight(const PackedWeight& weight);
  Head head(const HeadWeight& given, int64_t inputs, int64_t outputs);
  void kv_b_proj(const KvBProj& kv_b_proj);

  // Each of these adds a check. The first takes `count` indices that every row uses.
  const int32_t* indices(const Array& array, const char* name, int64_t count, Bounds bounds);
  const int32_t* index_a_row(const Array& array, const char* name, int64_t rows, Bounds bounds);
  Rows<const int32_t> rows_of_indices(const Array& array, const char* name, int64_t rows, Bounds bounds);
  Sequences sequences(const Array& query_lengths, const Array& context_lengths, const Array& block_tables,
                      int64_t num_kv_blocks, int64_t block_size);
  StateSlots state_slots(const Array& query_lengths, const Array& reads, const Array& writes, int64_t rows,
                         int64_t slots);
  Segments segments(const Array& lengths);

  const std::vector<Check>& checks() const { return checks_; }
  const std::vector<Extent>& written() const { return written_; }
  bool has_indices_in(const std::vector<Extent>& extents) const;

 private:
  template <typename T>
  T* take(const Array& array, const char* name, Shape shape, bool rows_apart) {
    require(array.dtype() == nanobind::dtype<std::remove_const_t<T>>(), name, "has the wrong type");
    lay_out(array, name, shape, rows_apart, std::is_const_v<T> ? Use::kRead : Use::kWritten);
    if (std::is_same_v<T, const int32_t>) indices_.push_back(read_.back());
    return static_cast<T*>(array.data());
  }

  Cache coded_cache(const Array& keys, const Array& values, const Array& scales, Use use);
  void lay_out(const Array& array, const char* name, Shape shape, bool rows_apart, Use use);
  void occupy(const char* name, const void* data, int64_t bytes, Use use);

  std::vector<Extent> read_, written_, indices_;
  std::vector<Check> checks_;
};

}  // namespace NYBBLE_ISA
