// Quantized GEMM for every integer form, such as GGUF's and FP4, with activations rounded to int8 in blocks of 32.
//
// It is weight-stationary: the weights of 32 inputs are decoded once, into registers, and then meet every row of a tall
// tile. So with many rows, bit planes, tables and the scales' own scales cost next to nothing. A group's sum is an
// exact integer, so every instruction set gives the same bits.

#include "matmul/integer_panels.h"
#include "matmul/short_products.h"

namespace NYBBLE_ISA {
namespace {

constexpr int kRowsAtOnce = 2;
[[maybe_unused]] constexpr int kWinogradSums = 3;  // Of their four. That gives all four vector units equal work.

// Each of these decodes a quad's codes into unsigned bytes below 2^kWidth.

template <int kCodeBits>
struct Plain {
  static constexpr int kBits = kCodeBits, kWidth = kBits;
  explicit Plain(const PackedWeight&) {}
  NYBBLE_INLINE Ints operator()(Ints codes) const { return codes; }
};

template <int kValueBits>
struct ThroughTable {
  static constexpr int kBits = 4, kWidth = kValueBits;
  explicit ThroughTable(const PackedWeight& weight) : table(repeat_bytes(weight.byte_table.data())) {}
  NYBBLE_INLINE Ints operator()(Ints codes) const { return look_up_bytes(table, codes); }
  const Ints table;
};

template <int kRows, int kWinograd, int kWidth, int kGroups>
NYBBLE_INLINE void multiply_rows(const GroupWeights<kWidth, kGroups> (&weights)[kGroups],
                                 const Scaling (&groups)[kGroups][kColumns], bool has_offsets, const int8_t* x,
                                 const ShortHeader<kGroups>* headers, Floats (*totals)[kColumns]) {
  Floats products[kRows][kColumns];
  NYBBLE_UNROLL for (int g = 0; g < kGroups; ++g) {
    Ints sums[kRows][kColumns];
    weights[g].template multiply<kWinograd>(x + g * kShortBlock / kGroups, headers, g, sums);
    NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
      NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
        const Floats sum = to_floats(sums[r][c]), scale = groups[g][c].scale;
        products[r][c] = g == 0 ? sum * scale : multiply_add(sum, scale, products[r][c]);
      }
    }
  }
  if (has_offsets) {
    NYBBLE_UNROLL for (int g = 0; g < kGroups; ++g) {
      NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats sum = splat(headers[r].groups[g].sum);
        NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
          products[r][c] = multiply_add(groups[g][c].offset, sum, products[r][c]);
        }
      }
    }
  }
  NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
    const Floats scale = splat(headers[r].scale);
    NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) totals[r][c] = multiply_add(products[r][c], scale, totals[r][c]);
  }
}

template <typename Decoder, int kGroups>
void multiply(const PackedWeight& weight, const uint8_t* panel, const int8_t* x, int rows, Totals& totals) {
  const IntegerShape& shape = weight.integers;
  const bool has_zeros = shape.scale_type == ScaleType::kWithZero, has_offsets = shape.has_offsets || has_zeros;
  const Decoder decode(weight);
  PanelReader reader(shape, panel);
  Scaling groups[kGroups][kColumns] = {};
  clear(totals, rows);
  for (int64_t left = shape.rows(); left > 0; left -= kShortBlock) {
    const uint8_t* codes = reader.next_block(groups);
    if (has_zeros) {  // A group's own zero point moves into its offset.
      NYBBLE_UNROLL for (int i = 0; i < kGroups * kColumns; ++i) {
        Scaling& group = groups[i / kColumns][i % kColumns];
        group.offset = multiply_add(-std::exchange(group.zero, Floats{}), group.scale, group.offset);
      }
    }
    GroupWeights<Decoder::kWidth, kGroups> weights[kGroups];
    NYBBLE_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      prefetch_quad<Decoder::kBits>(codes, quad);
      NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
        const Ints bytes = decode(load_quad<Decoder::kBits>(codes, quad, c));
        weights[quad * kGroups / kQuads].set(quad % (kQuads / kGroups), c, bytes);
      }
    }
    const auto* headers = reinterpret_cast<const ShortHeader<kGroups>*>(x + rows * kShortBlock);
    int64_t r = 0;
    const auto meet_rows = [&](auto count, auto winograd) __attribute__((always_inline)) {
      constexpr int kRows = count();
      _Pragma("GCC unroll 1") for (; r + kRows <= rows; r += kRows) {
        multiply_rows<kRows, winograd()>(weights, groups, has_offsets, x + r * kShortBlock, headers + r,
                                         totals.rows + r);
      }
    };
#ifdef __AVX512VNNI__
    if constexpr (Decoder::kWidth <= kWinogradWidth) {
      if (rows >= 4 && __builtin_cpu_is("amd")) {
        NYBBLE_UNROLL for (auto& group : weights) group.prepare_winograd();
        meet_rows(constant<kRowsAtOnce>, constant<kWinogradSums>);
      }
    }
#endif
    meet_rows(constant<kRowsAtOnce>, constant<0>);
    meet_rows(constant<1>, constant<0>);
    x = reinterpret_cast<const int8_t*>(headers + rows);
  }
}

template <typename Decoder>
void use(PackedWeight& weight) {
  weight.format.weight_bits = Decoder::kWidth;
  weight.kernel = weight.format.groups == 2 ? multiply<Decoder, 2> : multiply<Decoder, 1>;
}

}  // namespace

void use_short_blocks(PackedWeight& weight) {
  const IntegerShape& shape = weight.integers;
  TileFormat& format = weight.format;
  format.rounded = true, format.block = kShortBlock, format.groups = shape.group_size < kShortBlock ? 2 : 1;
  format.zero_point = shape.zero_point;
  format.tile_rows = std::clamp<int64_t>(kBandBytes / row_bytes(format) / 8 * 8, kMostTileRows / 2, kMostTileRows);
  if (!shape.table) return with_bits(shape.bits, [&](auto bits) { use<Plain<bits()>>(weight); });
  // The table is raised until its lowest value is 0, and so is the zero point.
  const auto [lowest, highest] = std::minmax_element(shape.table->begin(), shape.table->end());
  for (int code = 0; code < 16; ++code) weight.byte_table[code] = static_cast<uint8_t>((*shape.table)[code] - *lowest);
  format.zero_point -= static_cast<int>(*lowest);
  *highest - *lowest < 1 << kWinogradWidth ? use<ThroughTable<kWinogradWidth>>(weight) : use<ThroughTable<8>>(weight);
}

}  // namespace NYBBLE_ISA
