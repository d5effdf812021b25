// The panels and microkernels of the GEMMs, as in GotoBLAS, whatever the weights' form.
//
// Weights are packed in panels, two vectors of outputs wide. A vector's lanes are *outputs*, and activations are
// broadcast. So there are no horizontal sums, and one layout serves one row or a thousand. A form provides only a
// format for its tiles of activations, and a kernel that multiplies one panel by one tile.
#pragma once

#include "kernels.h"
#include "matmul/tiles.h"
#include "simd/vector.h"

namespace NYBBLE_ISA {

constexpr int kPanel = kColumns * kLanes;
constexpr int kPrefetchBytes = 2048;
// Bounds the working memory, since a step or an image may have tens of thousands of rows.
constexpr int64_t kPassRows = 512;

// The product of a panel and a tile.
struct Totals {
  Floats rows[kMostTileRows][kColumns];
  Floats* operator[](int row) { return rows[row]; }
};

// With few rows, a product waits for memory, which gives a core up to a third more from several distant places at once
// than from one. So the panels are cut into runs, and a panel of each run is multiplied at the same time.
constexpr int kStreams = 4, kMostStreamedRows = 4;

struct Streams {
  const uint8_t* panels[kStreams];  // Those past `count` repeat the first.
  int count;
};

inline Streams one_stream(const uint8_t* panel) { return {{panel, panel, panel, panel}, 1}; }

// A StreamKernel for a form that has a multiply_streams<rows>.
template <typename Form>
void multiply_any_streams(const PackedWeight& weight, const Streams& streams, const int8_t* tile, int rows,
                          Totals& totals) {
  with_constant<kMostStreamedRows>(
      rows, [&](auto count) { Form::template multiply_streams<count()>(weight, streams, tile, totals); });
}

template <typename Form, int... kIndices>
NYBBLE_INLINE auto kernel_for(int rows, std::integer_sequence<int, kIndices...>) {
  static constexpr std::array kKernels = {&Form::template multiply_tile<kIndices + 1>...};
  return kKernels[rows - 1];
}

// A TileKernel for a form whose sums stay in registers, which has a multiply_tile<rows> for 1 to kTileRows rows.
template <typename Form, int kTileRows>
void multiply_any_tile(const PackedWeight& weight, const uint8_t* panel, const int8_t* tile, int rows, Totals& totals) {
  kernel_for<Form>(rows, std::make_integer_sequence<int, kTileRows>{})(weight, panel, tile, totals);
}

template <int kRows>
NYBBLE_INLINE void clear(Totals& totals) {
  NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) totals[r][0] = totals[r][1] = Floats{};
}

inline void clear(Totals& totals, int rows) { std::memset(totals.rows, 0, rows * sizeof totals.rows[0]); }

template <int kRows>
NYBBLE_INLINE void add_scaled(const Floats (&sums)[kRows][kColumns], Pair scales, Totals& totals) {
  NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
    totals[r][0] = multiply_add(sums[r][0], scales.left, totals[r][0]);
    totals[r][1] = multiply_add(sums[r][1], scales.right, totals[r][1]);
  }
}

// Adds inputs [begin, end) of a float tile, times their weights. Each input has a step of kPanel weights, which
// decode(step) turns into floats.
template <int kRows, typename T, typename Decode>
NYBBLE_INLINE void accumulate_floats(const T* step, const int8_t* tile, int64_t begin, int64_t end,
                                     Floats (&sums)[kRows][kColumns], const Decode& decode) {
  while (begin < end) {
    const int64_t count = std::min(kFloatBlock - begin % kFloatBlock, end - begin);
    const float* x = float_input(tile, kRows, begin);
    for (int64_t k = 0; k < count; ++k, step += kPanel) {
      NYBBLE_UNROLL for (size_t offset = 0; offset < kPanel * sizeof(T); offset += kCacheLine) {
        __builtin_prefetch(step + (kPrefetchBytes + offset) / sizeof(T));
      }
      __builtin_prefetch(x + (2 * kFloatBlock + k) * kRows);  // Two blocks on: a tile may outgrow the first cache.
      const Pair weights = decode(step);
      NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats input = splat(x[r * kFloatBlock + k]);
        sums[r][0] = multiply_add(input, weights.left, sums[r][0]);
        sums[r][1] = multiply_add(input, weights.right, sums[r][1]);
      }
    }
    begin += count;
  }
}

// Calls write(address in y, vector of results, outputs left) for a panel's totals.
template <typename Write>
NYBBLE_INLINE void write_panel(const PackedWeight& weight, int64_t panel, const Floats (*totals)[kColumns],
                               int64_t rows, Output y, const Write& write) {
  for (int64_t c = 0, n = panel * kPanel; c < kColumns && n < weight.outputs; ++c, n += kLanes) {
    const int64_t left = weight.outputs - n;
    const Floats bias = weight.bias == nullptr ? Floats{} : load_some(weight.bias + n, left);
    for (int r = 0; r < rows; ++r) write(y[r] + n, totals[r][c] + bias, left);
  }
}

// Multiplies a tile of few rows by the panel at `index` in each run. Calls take(panel, its totals) for each, in order.
template <typename Take>
void multiply_runs(const PackedWeight& weight, int64_t index, const int8_t* tile, int rows, const Take& take) {
  const int64_t panels = divide_up(weight.outputs, kPanel), run = divide_up(panels, kStreams);
  Streams streams = one_stream(weight.panels + index * weight.panel_bytes);
  for (int64_t panel = index + run; panel < panels; panel += run) {
    streams.panels[streams.count++] = weight.panels + panel * weight.panel_bytes;
  }
  Totals totals;
  weight.stream_kernel(weight, streams, tile, rows, totals);
  for (int s = 0; s < streams.count; ++s) take(index + s * run, totals.rows + s * rows);
}

// Has one panel meet tiles [begin, end), and writes the results.
template <typename Write>
void multiply_panel(const PackedWeight& weight, int64_t panel, const Tiles& tiles, int64_t begin, int64_t end, Output y,
                    const Write& write) {
  for (int64_t tile = begin; tile < end; ++tile) {
    const int64_t rows = tiles.tiling.size(tile);
    const Output part = y.from(tiles.tiling.start(tile));
    for (int r = 0; r < rows; ++r) {
      for (int n = 0; n < kPanel; n += kCacheLine / sizeof(float)) __builtin_prefetch(part[r] + panel * kPanel + n, 1);
    }
    Totals totals;
    weight.kernel(weight, weight.panels + panel * weight.panel_bytes, tiles[tile], rows, totals);
    write_panel(weight, panel, totals.rows, rows, part, write);
  }
}

inline constexpr auto kStore = [](float* to, Floats results, int64_t count) { store_some(to, results, count); };

}  // namespace NYBBLE_ISA
