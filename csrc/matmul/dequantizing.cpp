// Integer weights as floats: weight-only quantized GEMM, such as W4A32, and the rows of a quantized embedding.
//
// The weights of eight inputs are dequantized into registers, and then meet every row of a tile.

#include "matmul/integer_panels.h"

namespace NYBBLE_ISA {
namespace {

constexpr int kRun = 8;
constexpr int kRowsAtOnce = 4;
constexpr int kTileRows = 24;
using Run = Floats[kRun][kColumns];

// Calls visit(first input, weights) for each run of a panel.
template <bool kHasTable, int kGroups, typename Visit>
NYBBLE_INLINE void for_each_run(const IntegerShape& shape, const uint8_t* panel, const Visit& visit) {
  PanelReader reader(shape, panel);
  Scaling groups[kGroups][kColumns] = {};
  for (int64_t start = 0; start < shape.rows(); start += kShortBlock) {
    const uint8_t* codes = reader.next_block(groups);
    Ints quads[kQuads][kColumns];
    with_bits(kHasTable ? 4 : shape.bits, [&](auto bits) __attribute__((always_inline)) {
      NYBBLE_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
        prefetch_quad<bits()>(codes, quad);
        NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) quads[quad][c] = load_quad<bits()>(codes, quad, c);
      }
    });
    _Pragma("GCC unroll 1") for (int k = 0; k < kShortBlock; k += kRun) {
      Run weights;
      NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
        const Scaling& group = groups[k * kGroups / kShortBlock][c];
        const Floats zero = group.zero + splat(static_cast<float>(shape.zero_point));
        NYBBLE_UNROLL for (int j = 0; j < kRun; ++j) {
          const Ints code = shift_right(quads[k / 4 + j / 4][c], j % 4 * 8);
          const Floats value = kHasTable ? look_up(shape.table->data(), code) : to_floats(code & splat(0xFF));
          weights[j][c] = multiply_add(value - zero, group.scale, group.offset);
        }
      }
      visit(start + k, weights);
    }
  }
}

template <int kRows>
NYBBLE_INLINE void multiply_rows(const Run& weights, const float* x, Floats (*totals)[kColumns]) {
  Floats sums[kRows][kColumns];
  NYBBLE_UNROLL for (int j = 0; j < kRun; ++j) {
    NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
      const Floats input = splat(x[r * kFloatBlock + j]);
      NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
        sums[r][c] = j == 0 ? weights[j][c] * input : multiply_add(weights[j][c], input, sums[r][c]);
      }
    }
  }
  NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) totals[r][0] += sums[r][0], totals[r][1] += sums[r][1];
}

template <bool kHasTable, int kGroups>
struct Dequantized {
  static void multiply(const PackedWeight& weight, const uint8_t* panel, const int8_t* tile, int rows, Totals& totals) {
    clear(totals, rows);
    const auto meet_rows = [&](uint64_t k, const Run& weights) __attribute__((always_inline)) {
      const float* x = float_input(tile, rows, k);
      int r = 0;
      for (; r + kRowsAtOnce <= rows; r += kRowsAtOnce) {
        multiply_rows<kRowsAtOnce>(weights, x + r * kFloatBlock, totals.rows + r);
      }
      _Pragma("GCC unroll 1") for (; r < rows; ++r) multiply_rows<1>(weights, x + r * kFloatBlock, totals.rows + r);
    };
    for_each_run<kHasTable, kGroups>(weight.integers, panel, meet_rows);
  }

  // Calls visit(input, its weights for each of the panel's outputs).
  template <typename Visit>
  static void for_each_input(const PackedWeight& weight, const uint8_t* panel, const Visit& visit) {
    const int32_t* order = weight.format.order;
    for_each_run<kHasTable, kGroups>(weight.integers, panel, [=](int64_t k, const Run& weights) {
      for (int j = 0; j < kRun; ++j) {
        const int64_t input = order == nullptr ? k + j : order[k + j];
        if (input >= 0) visit(input, weights[j]);
      }
    });
  }
};

template <typename Visit>
void with_form(const IntegerShape& shape, const Visit& visit) {
  if (shape.table)
    return shape.group_size < kShortBlock ? visit(Dequantized<true, 2>{}) : visit(Dequantized<true, 1>{});
  shape.group_size < kShortBlock ? visit(Dequantized<false, 2>{}) : visit(Dequantized<false, 1>{});
}

}  // namespace

void use_floats(PackedWeight& weight) {
  weight.format.bits = 32, weight.format.block = kFloatBlock, weight.format.tile_rows = kTileRows;
  with_form(weight.integers, [&](auto form) { weight.kernel = form.multiply; });
}

void dequantize_integers(const PackedWeight& weight, const uint8_t* panel, int output, float* to) {
  const auto take = [=](int64_t input, const Floats* weights) {
    to[input] = read<float>(reinterpret_cast<const float*>(weights) + output);
  };
  with_form(weight.integers, [&](auto form) { form.for_each_input(weight, panel, take); });
}

void dequantize_panel(const PackedWeight& weight, const uint8_t* panel, float* to) {
  const auto take = [=](int64_t input, const Floats* weights) {
    for (int c = 0; c < kColumns; ++c) store(to + input * kPanel + c * kLanes, weights[c]);
  };
  with_form(weight.integers, [&](auto form) { form.for_each_input(weight, panel, take); });
}

}  // namespace NYBBLE_ISA
