// The kernels. Activations are float32, one token a row.
//
// Same request, same bits: `rows` and the number of threads may change how work is tiled and shared, but never the
// precision of a value or the order of a sum.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "elements.h"
#include "pool.h"

namespace NYBBLE_ISA {

// Rows that are each contiguous, and `stride` elements apart.
template <typename T>
struct Rows {
  T* data;
  int64_t width, stride;
  T* operator[](int64_t row) const { return data + row * stride; }
};
using Input = Rows<const float>;
using Output = Rows<float>;

// A contiguous matrix in any of the float types.
struct Table {
  const void* data;
  Element element;
  int64_t rows, width;
};

// `groups * group_size` rows of 4-bit or 8-bit codes; the group size is a multiple of 32.
struct IntegerShape {
  int bits;
  int64_t outputs, groups, group_size;
};

struct IntegerWeight {
  IntegerShape shape;
  const uint8_t* packed;
  const int32_t* order;  // The input that each row of codes multiplies, or -1 for none. May be null.
};

// Keys are [blocks, heads, head_size, block_size], so that a vector's lanes are positions.
// Values are [blocks, heads, block_size, head_size].
struct Cache {
  void *keys, *values;
  Element element;
  int64_t blocks, heads, head_size, block_size;
};

// The sequences whose new tokens make up the rows, in order. Entries beyond the last row are not read.
struct Sequences {
  const int32_t *query_lengths, *context_lengths;
  Rows<const int32_t> block_tables;
  int64_t capacity;
};

// The runs of rows that attend only to themselves, in order.
struct Segments {
  const int32_t* lengths;
  int64_t count;
};

enum class Activation { kGelu, kGeluTanh, kQuickGelu, kSilu };

int64_t packed_bytes(IntegerShape shape);
void pack_integers(Pool& pool, IntegerShape shape, const uint8_t* codes, const float* scales, const uint8_t* zeros,
                   uint8_t* packed);

// y = x weightᵀ + bias, where bias may be null. Unless `exact`, x is rounded to 8 bits and multiplied in integers.
void integer_matmul(Pool& pool, int64_t rows, Input x, IntegerWeight weight, const float* bias, bool exact, Output y);

// `packed` is [panels, inputs, panel_width()], in the weight's type.
int64_t panel_width();
void pack_floats(Pool& pool, Table weight, void* packed);
void float_matmul(Pool& pool, int64_t rows, Input x, const void* packed, Element element, const float* bias, Output y);

// With `chosen`, output n is computed from the weight's row chosen[n].
void table_matmul(Pool& pool, int64_t rows, Input x, Table weight, const int32_t* chosen, const float* bias, Output y);

// The id -1 gives a row of zeros.
void embed(Pool& pool, int64_t rows, const int32_t* token_ids, Table table, Output y);
void add(Pool& pool, int64_t rows, Input a, Input b, Output y);
// Normalizes each run of `size` values.
void rms_norm(Pool& pool, int64_t rows, Input x, const float* weight, int64_t size, float epsilon, Output y);
void layer_norm(Pool& pool, int64_t rows, Input x, const float* weight, const float* bias, float epsilon, Output y);
void activate(Pool& pool, int64_t rows, Input x, Activation activation, Output y);
void gated_silu(Pool& pool, int64_t rows, Input gate, Input up, Output y);

// A row of `rotation` is the cosines of a position's angles, then their sines. Angle i is the position's
// coordinate axes[i] times frequencies[i].
void compute_rotation(Pool& pool, int64_t rows, Rows<const int32_t> positions, const int32_t* axes,
                      const float* frequencies, float scale, Output rotation);
void rotate_and_cache(Pool& pool, int64_t rows, Input queries, Input keys, Input values, Input rotation,
                      const int32_t* slots, Cache cache, Output rotated_queries);

// Causal attention over the last `window` positions.
void paged_attention(Pool& pool, int64_t rows, Input queries, Cache cache, Sequences sequences, float scale,
                     int64_t window, Output y);

// Unmasked attention within each segment, with queries and keys first turned by `rotation`.
void segment_attention(Pool& pool, int64_t rows, Input queries, Input keys, Input values, std::optional<Input> rotation,
                       Segments segments, int64_t head_size, Output y);

// The k largest values with their indices, best first; of equals, the lower index. NaN is reported as infinity.
std::vector<std::pair<float, int32_t>> top_k(const float* values, int64_t count, int64_t k);

// Throws unless every index is in [low, high).
void check_indices(const char* what, const int32_t* indices, int64_t count, int64_t low, int64_t high);

}  // namespace NYBBLE_ISA
