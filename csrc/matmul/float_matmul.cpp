// GEMM with float weights, in float32 arithmetic, on the panels that panels.h describes.
//
// A panel is [inputs, kPanel], in the weight's own type. Each sum runs through the inputs in order, within one lane.
// So every tile size and every instruction set gives the same bits.

#include "kernels.h"
#include "matmul/panels.h"
#include "simd/vector.h"

namespace NYBBLE_ISA {
namespace {

// In bfloat16, outputs n and n + kLanes share a 32-bit word, so that widening takes one instruction and not two.
template <typename T>
constexpr int place_of(int output) {
  return std::is_same_v<T, BFloat16> ? output % kLanes * 2 + output / kLanes : output;
}

template <typename T>
NYBBLE_INLINE Floats load_weights(const T* step, int column) {
  if constexpr (!std::is_same_v<T, BFloat16>) return load(step + column * kLanes);
  const Ints words = load_ints(step);
  return (Floats)(column == 0 ? shift_left(words, 16) : words & splat(~0xFFFF));
}

template <typename T>
struct FloatPanels {
  template <int kRows>
  static void multiply_tile(const PackedWeight& weight, const uint8_t* panel, const int8_t* tile, Totals& totals) {
    Floats sums[kRows][kColumns] = {};
    accumulate_floats(reinterpret_cast<const T*>(panel), tile, 0, weight.inputs, sums,
                      [](const T* step) { return Pair{load_weights(step, 0), load_weights(step, 1)}; });
    NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
      NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) totals[r][c] = sums[r][c];
    }
  }
};

}  // namespace

void pack_floats(Pool& pool, Table weight, void* packed) {
  const int64_t inputs = weight.width;
  with_type(weight.element, [&](auto type) {
    using T = decltype(type);
    pool.for_each(divide_up(weight.rows, kPanel), 1, [&](int64_t panel) {
      const int outputs = std::min<int64_t>(kPanel, weight.rows - panel * kPanel);
      const T* from = static_cast<const T*>(weight.data) + panel * kPanel * inputs;
      T* to = static_cast<T*>(packed) + panel * kPanel * inputs;
      // A little of each row at a time, so that what is being written stays in the first-level cache.
      for (int64_t start = 0; start < inputs; start += kCacheLine) {
        const int64_t end = std::min(start + kCacheLine, inputs);
        for (int n = 0; n < kPanel; ++n) {
          for (int64_t k = start; k < end; ++k)
            to[k * kPanel + place_of<T>(n)] = n < outputs ? from[n * inputs + k] : T{};
        }
      }
    });
  });
}

PackedWeight float_weight(const void* packed, Element element, int64_t inputs, int64_t outputs, const float* bias) {
  PackedWeight weight{
      static_cast<const uint8_t*>(packed), 0, inputs, outputs, inputs, bias, float_format(inputs), nullptr};
  with_type(element, [&](auto type) {
    weight.panel_bytes = inputs * kPanel * sizeof type;
    weight.kernel = multiply_any_tile<FloatPanels<decltype(type)>, kFloatTileRows>;
  });
  return weight;
}

}  // namespace NYBBLE_ISA
