// The GEMM's outer loops: shares the product of some rows and one packed weight among the threads.
// A quantized embedding is read from the same panels, so that a tied head needs no copy.

#include "elementwise/activations.h"
#include "kernels.h"
#include "matmul/panels.h"

namespace NYBBLE_ISA {

namespace {

// Calls work(panel, tiles, first tile, end tile, the rows of y) for each of y's panels and each band of rows.
template <typename Work>
void for_each_panel(Pool& pool, int64_t rows, Input x, const TileFormat& format, Output y, const Work& work) {
  const Tiling passes(rows, kPassRows);
  int8_t* const scratch = reserve_tiles(passes.size(0) * row_bytes(format));
  const uint32_t panels = divide_up(y.width, kPanel);  // Dividing 64 bits is slow enough to show.
  for (int64_t pass = 0; pass < passes.tiles; ++pass) {
    const int64_t first = passes.start(pass);
    const Tiles tiles(format, passes.size(pass), scratch);
    pool.for_each(passes.size(pass), 4, [&](int64_t row) { tiles.prepare_row(row, x[first + row]); });
    const Tiling bands(tiles.tiling.tiles, band_tiles(format));
    pool.for_each(bands.tiles * panels, 1, [&](uint32_t item) {
      const int64_t band = item / panels;
      work(item % panels, tiles, bands.start(band), bands.start(band + 1), y.from(first));
    });
  }
}

// The same for rows that the weight's StreamKernel takes. Calls take(panel, its totals) for each of the weight's
// panels.
template <typename Take>
void stream_panels(Pool& pool, int64_t rows, Input x, const PackedWeight& weight, const Take& take) {
  const Tiles tiles(weight.format, rows, reserve_tiles(rows * row_bytes(weight.format)));
  for (int64_t row = 0; row < rows; ++row) tiles.prepare_row(row, x[row]);
  pool.for_each(divide_up(weight.outputs, kPanel * kStreams), 1,
                [&](int64_t index) { multiply_runs(weight, index, tiles[0], rows, take); });
}

// Some of a weight's outputs, from the start of a panel on.
PackedWeight outputs_of(const PackedWeight& weight, int64_t first, int64_t count) {
  PackedWeight part = weight;
  part.panels += first / kPanel * weight.panel_bytes, part.outputs = count;
  if (weight.bias != nullptr) part.bias += first;
  return part;
}

}  // namespace

int64_t panel_width() { return kPanel; }

void linear(Pool& pool, int64_t rows, Input x, const PackedWeight& weight, Output y) {
  if (rows <= weight.streamed_rows) {
    return stream_panels(pool, rows, x, weight,
                         [&](int64_t panel, auto totals) { write_panel(weight, panel, totals, rows, y, kStore); });
  }
  for_each_panel(pool, rows, x, weight.format, y,
                 [&](const auto&... part) { multiply_panel(weight, part..., kStore); });
}

void gated_linear(Pool& pool, int64_t rows, Input x, const PackedWeight& weight, Activation activation, Output y) {
  const PackedWeight gate = outputs_of(weight, 0, y.width), up = outputs_of(weight, y.width, y.width);
  const int64_t panels = y.width / kPanel;
  with_activation(activation, [&](const auto& function) {
    const auto apply = [&](float* to, Floats ups, int64_t) { store(to, function(load(to)) * ups); };
    if (rows <= weight.streamed_rows && 2 * panels % kStreams == 0) {  // Then a gate and its `up` go together.
      return stream_panels(pool, rows, x, weight, [&](int64_t panel, auto totals) {
        if (panel < panels) return write_panel(gate, panel, totals, rows, y, kStore);
        write_panel(up, panel - panels, totals, rows, y, apply);
      });
    }
    for_each_panel(pool, rows, x, weight.format, y, [&](const auto&... part) {
      multiply_panel(gate, part..., kStore);
      multiply_panel(up, part..., apply);
    });
  });
}

void linear_chosen(Pool& pool, const float* x, const PackedWeight& weight, const int32_t* chosen, Output y) {
  const Tiles tiles(weight.format, 1, reserve_tiles(row_bytes(weight.format)));
  tiles.prepare_row(0, x);
  pool.for_each(y.width, 1, [&](int64_t first) {
    const int64_t panel = chosen[first] / kPanel;
    if (first > 0 && chosen[first - 1] / kPanel == panel) return;
    Totals totals;
    weight.kernel(weight, weight.panels + panel * weight.panel_bytes, tiles[0], 1, totals);
    for (int64_t n = first; n < y.width && chosen[n] / kPanel == panel; ++n) {
      y[0][n] = read<float>(reinterpret_cast<const float*>(totals[0]) + chosen[n] % kPanel);
    }
  });
}

void embed_packed(Pool& pool, int64_t rows, const int32_t* token_ids, const PackedWeight& weight, int64_t before,
                  Output y) {
  pool.for_each(rows, 1, [&](int64_t row) {
    const int64_t own = token_ids[row] - before;
    if (own < 0 || own >= weight.outputs) return static_cast<void>(std::fill_n(y[row], y.width, 0.0f));
    weight.dequantize(weight, weight.panels + own / kPanel * weight.panel_bytes, own % kPanel, y[row]);
  });
}

}  // namespace NYBBLE_ISA
