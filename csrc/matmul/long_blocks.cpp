// Quantized GEMM for AWQ, GPTQ and RTN: W4A8 and W8A8, in groups of 64 or more that each have a scale and a zero point.
//
// Activations are rounded to int8 in blocks of 64, each with its own scale. A tile's sums stay in registers for a
// block. They are exact integers, so every instruction set gives the same bits.

#include "matmul/integer_panels.h"
#include "matmul/long_products.h"

namespace NYBBLE_ISA {
namespace {

constexpr int kRowsAtOnce = kRegisters == 32 ? 12 : 4;
constexpr int kWidenedRows = kHasVnni ? 6 : 4;                   // VNNI's sums wait longer for each other.
constexpr int kStreamedRows = kHasVnni ? kMostStreamedRows : 2;  // More are limited by arithmetic.

struct Group {
  Floats scales[kColumns], centres[kColumns];  // The second is kCentre less the zero point.
};

template <int kBits>
NYBBLE_INLINE Group read_group(const uint8_t* header) {
  const Scaling left = scale_with_zero(header, 0), right = scale_with_zero(header, 1);
  return {{left.scale, right.scale}, {splat(kCentre<kBits>) - left.zero, splat(kCentre<kBits>) - right.zero}};
}

// Adds one block's products to a few rows' totals. The group is read only when the products have freed their registers.
template <int kRows, typename Method, typename Codes, typename Read>
NYBBLE_INLINE void add_block(const Codes& codes, const Read& group_of, const int8_t* x, const BlockHeader* blocks,
                             Floats (*totals)[kColumns]) {
  Ints sums[kRows][kColumns];
  multiply_block(Method{}, codes, x, blocks, sums);
  const Group& group = group_of();
  NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
    const Floats scale = splat(blocks[r].scale), sum = splat(blocks[r].sum);
    NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
      // These are integers below 2^24, so floats hold them exactly.
      const Floats product = multiply_add(group.centres[c], sum, to_floats(sums[r][c]));
      totals[r][c] = multiply_add(product, group.scales[c] * scale, totals[r][c]);
    }
  }
}

// Calls visit(codes, their group's header, the tile's values, their headers) for each block.
template <int kBits, typename Visit>
NYBBLE_INLINE void for_each_block(const PackedWeight& weight, const uint8_t* panel, const int8_t* x, int64_t rows,
                                  const Visit& visit) {
  const int64_t group_size = weight.group_size;
  for (int64_t left = weight.format.length; left > 0; left -= group_size) {
    const uint8_t* header = panel;
    prefetch(header, 0, kStepBytes);
    panel += kStepBytes;
    for (int64_t k = 0; k < group_size; k += kLongBlock) {
      visit(InPanel<kBits>{panel}, header, x, reinterpret_cast<const BlockHeader*>(x + rows * kLongBlock));
      panel += kLongBlock / kShortBlock * block_bytes(kBits);
      x += rows * (kLongBlock + sizeof(BlockHeader));
    }
  }
}

template <int kBits, typename Method = Direct>
struct LongBlocks {
  template <int kRows>
  static void multiply_tile(const PackedWeight& weight, const uint8_t* panel, const int8_t* tile, Totals& totals) {
    clear<kRows>(totals);
    const auto visit = [&](auto codes, const uint8_t* header, auto... rows) __attribute__((always_inline)) {
      add_block<kRows, Method>(codes, [=] { return read_group<kBits>(header); }, rows..., totals.rows);
    };
    for_each_block<kBits>(weight, panel, tile, kRows, visit);
  }

  template <int kRows>
  static void multiply_streams(const PackedWeight& weight, const Streams& streams, const int8_t* tile, Totals& totals) {
    clear<kStreams * kRows>(totals);
    const auto visit = [&](auto codes, const uint8_t* header, auto... rows) __attribute__((always_inline)) {
      _Pragma("GCC unroll 1") for (int s = 0; s < streams.count; ++s) {
        const int64_t apart = streams.panels[s] - streams.panels[0];
        if (s > 0 && codes.codes == header + kStepBytes) prefetch(header + apart, 0, kStepBytes);
        const auto group = [=] { return read_group<kBits>(header + apart); };
        add_block<kRows, Method>(InPanel<kBits>{codes.codes + apart}, group, rows..., totals.rows + s * kRows);
      }
    };
    for_each_block<kBits>(weight, streams.panels[0], tile, kRows, visit);
  }
};

// Has a block meet kRows rows, so many times over.
template <int kRows>
NYBBLE_OUTLINE void add_rows(const Widened& codes, const Group& group, const int8_t* x, const BlockHeader* blocks,
                             Floats (*totals)[kColumns], int64_t times) {
  for (; times > 0; --times, x += kRows * kLongBlock, blocks += kRows, totals += kRows) {
    asm volatile("" : "+r"(x), "+r"(blocks), "+r"(totals) : : "memory");  // Or GCC would copy the codes to the stack.
    add_block<kRows, Direct>(codes, [&]() -> const Group& { return group; }, x, blocks, totals);
  }
}

// With 16 registers, too few rows share the widening of each nibble. So a tall tile has a block widened only once.
void multiply_tall_tile(const PackedWeight& weight, const uint8_t* panel, const int8_t* tile, int rows,
                        Totals& totals) {
  if (rows <= kRowsAtOnce) return multiply_any_tile<LongBlocks<4>, kRowsAtOnce>(weight, panel, tile, rows, totals);
  const int whole = rows / kWidenedRows * kWidenedRows;
  const auto visit = [&](auto codes, const uint8_t* header, const int8_t* x,
                         const BlockHeader* blocks) __attribute__((always_inline)) {
    const Group group = read_group<4>(header);
    Widened widened;
    NYBBLE_UNROLL for (int quad = 0; quad < kLongBlock / 4; ++quad) {
      codes.fetch_ahead(quad);
      NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) widened.quads[quad][c] = codes(quad, c);
    }
    add_rows<kWidenedRows>(widened, group, x, blocks, totals.rows, rows / kWidenedRows);
    with_constant<kWidenedRows - 1>(rows - whole, [&](auto count) __attribute__((always_inline)) {
      add_rows<count()>(widened, group, x + whole * kLongBlock, blocks + whole, totals.rows + whole, 1);
    });
  };
  clear(totals, rows);
  for_each_block<4>(weight, panel, tile, rows, visit);
}

template <typename Form>
void use(PackedWeight& weight) {
  weight.kernel = multiply_any_tile<Form, kRowsAtOnce>;
  weight.stream_kernel = multiply_any_streams<Form>, weight.streamed_rows = kStreamedRows;
}

}  // namespace

void use_long_blocks(PackedWeight& weight) {
  TileFormat& format = weight.format;
  format.bits = 8, format.block = kLongBlock, format.tile_rows = kRowsAtOnce;
  if (weight.integers.bits == 8) return use<LongBlocks<8>>(weight);
#ifdef __AVX512VNNI__
  if (is_amd()) return use<LongBlocks<4, Winograd>>(weight);
#endif
  use<LongBlocks<4>>(weight);
  if constexpr (kRegisters == 16) weight.kernel = multiply_tall_tile, format.tile_rows = tall_tile_rows(format);
}

}  // namespace NYBBLE_ISA
