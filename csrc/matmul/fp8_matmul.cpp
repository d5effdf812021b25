// Weight-only quantized GEMM with FP8 (E4M3) weights, in float32 arithmetic, on the panels that panels.h describes.
//
// A panel is, for each group, 2 vectors of scales and then [the group's inputs, kPanel] codes.
//
// A code's sign, exponent and fraction, moved to their places in a float16, make its value divided by 256, even if it
// is subnormal. So the processor's float16 conversion decodes it exactly, and the scales make up the 256.

#include "kernels.h"
#include "matmul/panels.h"
#include "simd/vector.h"

namespace NYBBLE_ISA {
namespace {

constexpr int kScaleBytes = kPanel * sizeof(float);

int64_t panel_bytes(Fp8Shape shape) { return shape.groups() * kScaleBytes + shape.inputs * kPanel; }

bool is_nan(uint8_t code) { return (code & 0x7F) == 0x7F; }

struct Fp8Panels {
  template <int kRows>
  static void multiply_tile(const PackedWeight& weight, const uint8_t* panel, const int8_t* tile, Totals& totals) {
    clear<kRows>(totals);
    for (int64_t start = 0; start < weight.inputs; start += weight.group_size) {
      const int64_t end = std::min(start + weight.group_size, weight.inputs);
      Floats sums[kRows][kColumns] = {};
      accumulate_floats(panel + kScaleBytes, tile, start, end, sums,
                        [](const uint8_t* step) { return load_fp8(step); });
      const auto* scales = reinterpret_cast<const float*>(panel);
      add_scaled(sums, {load(scales), load(scales + kLanes)}, totals);
      panel += kScaleBytes + (end - start) * kPanel;
    }
  }
};

void dequantize_fp8(const PackedWeight& weight, const uint8_t* panel, int output, float* to) {
  for (int64_t start = 0; start < weight.inputs; start += weight.group_size) {
    const auto scale = read<float>(panel + output * sizeof(float));
    panel += kScaleBytes;
    for (int64_t k = start; k < std::min(start + weight.group_size, weight.inputs); ++k, panel += kPanel) {
      const Pair values = load_fp8(panel);
      to[k] = scale * read<float>(reinterpret_cast<const float*>(&values) + output);
    }
  }
}

}  // namespace

int64_t packed_bytes(Fp8Shape shape) { return divide_up(shape.outputs, kPanel) * panel_bytes(shape); }

void pack_fp8(Pool& pool, Fp8Shape shape, const uint8_t* codes, const float* scales, uint8_t* packed) {
  const int64_t groups = shape.groups();
  pool.for_each(divide_up(shape.outputs, kPanel) * groups, 16, [=](int64_t item) {
    const int64_t panel = item / groups, group = item % groups, start = group * shape.group_size;
    const int64_t count = std::min(shape.group_size, shape.inputs - start);
    uint8_t* const to = packed + panel * panel_bytes(shape) + group * kScaleBytes + start * kPanel;
    std::memset(to, 0, kScaleBytes + count * kPanel);
    for (int64_t n = 0, output = panel * kPanel; n < kPanel && output < shape.outputs; ++n, ++output) {
      const uint8_t* from = codes + output * shape.inputs + start;
      for (int64_t k = 0; k < count; ++k) to[kScaleBytes + k * kPanel + n] = from[k];
      // A NaN code would decode as 480. In the scale, it spoils the same output.
      const float scale = std::count_if(from, from + count, is_nan) > 0 ? NAN : 256 * scales[output * groups + group];
      std::memcpy(to + n * sizeof scale, &scale, sizeof scale);
    }
  });
}

PackedWeight fp8_weight(Fp8Shape shape, const uint8_t* packed, const float* bias) {
  const TileKernel kernel = multiply_any_tile<Fp8Panels, kFloatTileRows>;
  const TileFormat format = float_format(shape.inputs);
  return {packed, panel_bytes(shape), shape.inputs, shape.outputs, shape.group_size, bias, format,
          kernel, dequantize_fp8};
}

}  // namespace NYBBLE_ISA
