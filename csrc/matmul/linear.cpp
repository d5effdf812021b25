// The GEMM's outer loops: shares the product of some rows and one packed weight among the threads.
// A quantized embedding is read from the same panels, so that a tied head needs no copy.

#include "kernels.h"
#include "matmul/panels.h"

namespace NYBBLE_ISA {

int64_t panel_width() { return kPanel; }

void linear(Pool& pool, int64_t rows, Input x, const PackedWeight& weight, Output y) {
  const Tiling passes(rows, kPassRows);
  int8_t* const scratch = reserve_tiles(passes.size(0) * row_bytes(weight.format));
  const uint32_t panels = divide_up(y.width, kPanel);  // Dividing 64 bits is slow enough to show.
  for (int64_t pass = 0; pass < passes.tiles; ++pass) {
    const int64_t first = passes.start(pass);
    const Tiles tiles(weight.format, passes.size(pass), scratch);
    pool.for_each(passes.size(pass), 4, [&](int64_t row) { tiles.prepare_row(row, x[first + row]); });
    const Tiling bands(tiles.tiling.tiles, band_tiles(weight.format));
    pool.for_each(bands.tiles * panels, 1, [&](uint32_t item) {
      const int64_t band = item / panels;
      multiply_panel(weight, item % panels, tiles, bands.start(band), bands.start(band + 1), y.from(first), kStore);
    });
  }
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
