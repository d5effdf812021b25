// How a matrix product with packed weights is cut up and shared, whatever the weights' type.
//
// Weights are packed in panels, two vectors of outputs wide. A vector's lanes are *outputs*, and activations are
// broadcast. So there are no horizontal sums, and one layout serves one row or a thousand. Activations are laid out in
// tiles, of as many rows as have their sums in registers. Panels and tiles are both read front to back.
#pragma once

#include "kernels.h"
#include "vector.h"

namespace NYBBLE_ISA {

constexpr int kPanel = kColumns * kLanes;
constexpr int kPrefetchBytes = 2048;
// The activations that meet one panel after another should stay in the second-level cache.
constexpr int64_t kBandBytes = 256 << 10;
// Bounds the memory for tiles, since an image may have tens of thousands of rows.
constexpr int64_t kPassRows = 512;

template <int kRows>
using Totals = Floats[kRows][kColumns];

struct Panels {
  const uint8_t* data;
  int64_t stride;     // In bytes.
  const float* bias;  // May be null.
};

inline void write_tile(const Floats (*totals)[kColumns], int rows, const float* bias, Output y) {
  for (int64_t c = 0, n = 0; c < kColumns && n < y.width; ++c, n += kLanes) {
    const Floats offsets = bias == nullptr ? Floats{} : load_some(bias + n, y.width - n);
    for (int r = 0; r < rows; ++r) store_some(y[r] + n, totals[r][c] + offsets, y.width - n);
  }
}

// Has every panel meet every tile.
template <int kTileRows, typename Multiply>
void multiply_tiles(Pool& pool, const Tiling& tiling, Rows<int8_t> tiles, Panels weight, Output y,
                    const Multiply& multiply) {
  const Tiling bands(tiling.tiles, std::max<int64_t>(2, kBandBytes / (kTileRows * tiles.stride)));
  const uint32_t panels = divide_up(y.width, kPanel);  // Dividing 64 bits is slow enough to show.
  pool.for_each(bands.tiles * panels, 1, [&](uint32_t item) {
    const int64_t band = item / panels, panel = item % panels;
    for (int64_t tile = bands.start(band); tile < bands.start(band + 1); ++tile) {
      const int64_t first_row = tiling.start(tile);
      const Output part{y[first_row] + panel * kPanel, y.width - panel * kPanel, y.stride};
      with_constant<kTileRows>(tiling.size(tile), [&](auto tile_rows) {
        Totals<tile_rows()> totals;
        for (int r = 0; r < tile_rows(); ++r) {
          for (int c = 0; c < kColumns; ++c) {
            totals[r][c] = Floats{};
            __builtin_prefetch(part[r] + c * kLanes, 1);
          }
        }
        multiply(weight.data + panel * weight.stride, tiles[first_row], totals);
        write_tile(totals, tile_rows, weight.bias == nullptr ? nullptr : weight.bias + panel * kPanel, part);
      });
    }
  });
}

// The calling thread's room for tiles, which every type of weight shares.
inline int8_t* reserve_tiles(int64_t bytes) {
  static thread_local Scratch<int8_t> scratch;
  return scratch.reserve(bytes);
}

// y = x weightᵀ + bias. prepare_row(row of x, index in tile, tile's rows, tile) lays out `row_bytes` of a tile, and
// multiply(panel, tile, totals) computes the totals, which start at zero.
template <int kTileRows, typename PrepareRow, typename Multiply>
void multiply_panels(Pool& pool, int64_t rows, Input x, int64_t row_bytes, Panels weight, Output y,
                     const PrepareRow& prepare_row, const Multiply& multiply) {
  const Tiling passes(rows, kPassRows);
  const Rows<int8_t> tiles{reserve_tiles(passes.size(0) * row_bytes), row_bytes, row_bytes};
  for (int64_t pass = 0; pass < passes.tiles; ++pass) {
    const int64_t first = passes.start(pass);
    const Tiling tiling(passes.size(pass), kTileRows);
    pool.for_each(passes.size(pass), 4, [&](int64_t row) {
      const int64_t tile = tiling.tile_of(row);
      prepare_row(x[first + row], row - tiling.start(tile), tiling.size(tile), tiles[tiling.start(tile)]);
    });
    multiply_tiles<kTileRows>(pool, tiling, tiles, weight, {y[first], y.width, y.stride}, multiply);
  }
}

}  // namespace NYBBLE_ISA
