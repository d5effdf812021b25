// Quantized GEMM for every integer form, such as GGUF's and FP4, with activations rounded to int8 in blocks of 32.
//
// It is weight-stationary: the weights of 32 inputs are decoded once, into registers, and then meet every row of a tall
// tile. So with many rows, bit planes, tables and the scales' own scales cost next to nothing. A group's sum is an
// exact integer, so every instruction set gives the same bits.

#include "matmul/integer_panels.h"
#include "matmul/short_products.h"

namespace NYBBLE_ISA {
namespace {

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

// Adds one block's products to a few rows' totals. multiply(x, group, sums) gives a group's integer sums.
template <int kRows, int kGroups, typename Multiply>
NYBBLE_INLINE void add_block(const Multiply& multiply, const Scaling (&groups)[kGroups][kColumns], bool has_offsets,
                             RowsOfBlock<kGroups> x, Floats (*totals)[kColumns]) {
  Floats results[kRows][kColumns];
  NYBBLE_UNROLL for (int g = 0; g < kGroups; ++g) {
    Ints sums[kRows][kColumns];
    multiply(x, g, sums);
    NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
      const Floats row_scale = splat(x.headers[r].scale), unmagic = splat(x.headers[r].unmagic);
      NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
        const Floats scale = groups[g][c].scale;
        Floats& result = results[r][c];
        if constexpr (kGroups == 1) {
          result = multiply_add(multiply_add((Floats)sums[r][c], row_scale, unmagic), scale, totals[r][c]);
        } else if (g == 0) {  // Two groups take fewer multiplications if they share that by the row's scale.
          result = to_floats(sums[r][c]) * scale;
        } else {
          result = multiply_add(multiply_add(to_floats(sums[r][c]), scale, result), row_scale, totals[r][c]);
        }
      }
    }
  }
  if (has_offsets) {
    NYBBLE_UNROLL for (int g = 0; g < kGroups; ++g) {
      NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats sum = splat(x.sums(r, g).sum);
        NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
          results[r][c] = multiply_add(groups[g][c].offset, sum, results[r][c]);
        }
      }
    }
  }
  NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) totals[r][0] = results[r][0], totals[r][1] = results[r][1];
}

// Calls visit(decoded, groups, has_offsets, rows of the tile) for each block. decoded(quad, column) gives its weights.
template <typename Decoder, int kGroups, typename Visit>
NYBBLE_INLINE void for_each_block(const PackedWeight& weight, const uint8_t* panel, const int8_t* tile, int64_t rows,
                                  const Visit& visit) {
  const IntegerShape& shape = weight.integers;
  const bool has_zeros = shape.scale_type == ScaleType::kWithZero, has_offsets = shape.has_offsets || has_zeros;
  const Decoder decode(weight);
  PanelReader reader(shape, panel);
  Scaling groups[kGroups][kColumns] = {};
  for (int64_t left = shape.rows(); left > 0; left -= kShortBlock) {
    const uint8_t* codes = reader.next_block(groups);
    if (has_zeros) {  // A group's own zero point moves into its offset.
      NYBBLE_UNROLL for (int i = 0; i < kGroups * kColumns; ++i) {
        Scaling& group = groups[i / kColumns][i % kColumns];
        group.offset = multiply_add(-std::exchange(group.zero, Floats{}), group.scale, group.offset);
      }
    }
    const auto decoded = [&](int quad, int column) __attribute__((always_inline)) {
      if (column == 0) prefetch_quad<Decoder::kBits>(codes, quad);
      return decode(load_quad<Decoder::kBits>(codes, quad, column));
    };
    const auto* headers = reinterpret_cast<const ShortHeader<kGroups>*>(tile + rows * kShortBlock);
    visit(decoded, groups, has_offsets, RowsOfBlock<kGroups>{tile, headers});
    tile = reinterpret_cast<const int8_t*>(headers + rows);
  }
}

// A lone row uses each weight as it is decoded, and keeps its totals in registers.
template <typename Decoder, int kGroups>
void multiply_row(const PackedWeight& weight, const uint8_t* panel, const int8_t* tile, Totals& totals) {
  Floats own[1][kColumns] = {};
  const auto visit = [&](const auto& decoded, const auto& groups, bool has_offsets, auto block)
                         __attribute__((always_inline)) {
                           const auto multiply = [&](auto x, int group, auto& sums) __attribute__((always_inline)) {
                             multiply_group<Decoder::kWidth, 0>(decoded, nullptr, x, group, sums);
                           };
                           add_block<1>(multiply, groups, has_offsets, block, own);
                         };
  for_each_block<Decoder, kGroups>(weight, panel, tile, 1, visit);
  totals[0][0] = own[0][0], totals[0][1] = own[0][1];
}

template <typename Decoder, int kGroups, int kWinograd, int kRowsAtOnce = 2>
void multiply_rows(const PackedWeight& weight, const uint8_t* panel, const int8_t* tile, int rows, Totals& totals) {
  constexpr int kRowBytes = kShortBlock + sizeof(ShortHeader<kGroups>);
  const auto visit = [&](const auto& decoded, const auto& groups, bool has_offsets,
                         auto block) __attribute__((always_inline)) {
    Ints weights[kQuads][kColumns], terms[kGroups][kColumns] = {};
    NYBBLE_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
        weights[quad][c] = decoded(quad, c);
#ifdef __AVX512VNNI__
        if (c < kWinograd && quad % 2 == 1) {
          weights[quad][c] |= splat(kTopBits);
          add_byte_products(terms[quad * kGroups / kQuads][c], weights[quad][c], weights[quad - 1][c]);
        }
#endif
      }
    }
    const auto multiply = [&](auto x, int group, auto& sums) __attribute__((always_inline)) {
      const auto kept = [&](int quad, int c) __attribute__((always_inline)) { return weights[quad][c]; };
      multiply_group<Decoder::kWidth, kWinograd>(kept, terms[group], x, group, sums);
    };
    int64_t r = 0;
    do {  // GCC gives this loop the registers only if it knows that it is the hot one.
      const int8_t* next = block.codes + (rows + r) * kRowBytes;  // A tile outgrows the first cache.
      __builtin_prefetch(next), __builtin_prefetch(next + kCacheLine);
      add_block<kRowsAtOnce>(multiply, groups, has_offsets, block.from(r), totals.rows + r);
      r += kRowsAtOnce;
    } while (__builtin_expect_with_probability(r + kRowsAtOnce <= rows, true, 0.95));
    for (int left = kRowsAtOnce - 1; left > 0 && __builtin_expect(r < rows, false); --left, ++r) {
      add_block<1>(multiply, groups, has_offsets, block.from(r), totals.rows + r);
    }
  };
  clear(totals, rows);
  for_each_block<Decoder, kGroups>(weight, panel, tile, rows, visit);
}

template <typename Decoder, int kGroups>
void multiply_any(const PackedWeight& weight, const uint8_t* panel, const int8_t* tile, int rows, Totals& totals) {
  if (rows == 1) return multiply_row<Decoder, kGroups>(weight, panel, tile, totals);
#ifdef __AVX512VNNI__
  if constexpr (Decoder::kWidth <= kWinogradWidth) {
    // With two groups, their conversions already keep the units that do not multiply half busy.
    constexpr int kWinograd = kGroups == 1 ? kColumns : 1;
    if (rows > 3 && is_amd()) return multiply_rows<Decoder, kGroups, kWinograd>(weight, panel, tile, rows, totals);
  }
#elif defined(__AVX2__) && !defined(__AVX512F__)
  // A block's weights do not fit these registers, so more rows share each load of them.
  if constexpr (Decoder::kWidth < 8 || kHasVnni) {
    if (rows >= 12) return multiply_rows<Decoder, kGroups, 0, 4>(weight, panel, tile, rows, totals);
  }
#endif
  multiply_rows<Decoder, kGroups, 0>(weight, panel, tile, rows, totals);
}

template <typename Decoder>
void use(PackedWeight& weight) {
  weight.format.weight_bits = Decoder::kWidth;
  weight.kernel = weight.format.groups == 2 ? multiply_any<Decoder, 2> : multiply_any<Decoder, 1>;
}

}  // namespace

void use_short_blocks(PackedWeight& weight) {
  const IntegerShape& shape = weight.integers;
  TileFormat& format = weight.format;
  format.bits = 8, format.block = kShortBlock, format.groups = shape.group_size < kShortBlock ? 2 : 1;
  format.zero_point = shape.zero_point;
  format.tile_rows = tall_tile_rows(format);
  if (!shape.table) return with_bits(shape.bits, [&](auto bits) { use<Plain<bits()>>(weight); });
  // The table is raised until its lowest value is 0, and so is the zero point.
  const auto [lowest, highest] = std::minmax_element(shape.table->begin(), shape.table->end());
  for (int code = 0; code < 16; ++code) weight.byte_table[code] = static_cast<uint8_t>((*shape.table)[code] - *lowest);
  format.zero_point -= static_cast<int>(*lowest);
  *highest - *lowest < 1 << kWinogradWidth ? use<ThroughTable<kWinogradWidth>>(weight) : use<ThroughTable<8>>(weight);
}

}  // namespace NYBBLE_ISA
