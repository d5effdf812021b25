// Matrix products with float weights, in float32 arithmetic, on the panels that panels.h describes.
//
// A panel is [inputs, kPanel], in the weight's own type. Each sum runs through the inputs in order, within one lane.
// So every tile size and every instruction set gives the same bits.

#include "kernels.h"
#include "panels.h"
#include "vector.h"

namespace NYBBLE_ISA {
namespace {

constexpr int kTileRows = kRegisters == 32 ? 12 : 6;
// A tile of activations is [blocks, rows, kBlock]: whole vectors to copy, and constant offsets to broadcast from.
constexpr int kBlock = 16;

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

void copy_row(const float* row, int64_t inputs, int index, int tile_rows, float* tile) {
  for (int64_t k = 0; k < inputs; k += kBlock) {
    widen(row + k, std::min<int64_t>(kBlock, inputs - k), tile + k * tile_rows + index * kBlock);
  }
}

template <typename T, int kRows>
__attribute__((noinline)) void multiply_tile(const T* panel, int64_t inputs, const float* x, Totals<kRows>& totals) {
  Floats sums[kRows][kColumns] = {};
  for (; inputs > 0; inputs -= kBlock, x += kRows * kBlock) {
    const int64_t count = std::min<int64_t>(kBlock, inputs);
    for (int64_t k = 0; k < count; ++k, panel += kPanel) {
      NYBBLE_UNROLL for (size_t offset = 0; offset < kPanel * sizeof(T); offset += kCacheLine) {
        __builtin_prefetch(panel + (kPrefetchBytes + offset) / sizeof(T));
      }
      __builtin_prefetch(x + (2 * kBlock + k) * kRows);  // Two blocks on: a tile may outgrow the first-level cache.
      const Floats weights[kColumns] = {load_weights(panel, 0), load_weights(panel, 1)};
      NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats input = splat(x[r * kBlock + k]);
        NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) sums[r][c] = multiply_add(input, weights[c], sums[r][c]);
      }
    }
  }
  NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
    NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) totals[r][c] = sums[r][c];
  }
}

}  // namespace

int64_t panel_width() { return kPanel; }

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

void float_matmul(Pool& pool, int64_t rows, Input x, const void* packed, Element element, const float* bias, Output y) {
  with_type(element, [&](auto type) {
    using T = decltype(type);
    const Panels weight{static_cast<const uint8_t*>(packed), x.width * kPanel * int64_t{sizeof(T)}, bias};
    multiply_panels<kTileRows>(
        pool, rows, x, round_up(x.width, kBlock) * sizeof(float), weight, y,
        [&](const float* row, int index, int tile_rows, int8_t* tile) {
          copy_row(row, x.width, index, tile_rows, reinterpret_cast<float*>(tile));
        },
        [&](const uint8_t* panel, const int8_t* tile, auto& totals) {
          multiply_tile(reinterpret_cast<const T*>(panel), x.width, reinterpret_cast<const float*>(tile), totals);
        });
  });
}

}  // namespace NYBBLE_ISA
