// Quantized GEMM for AWQ, GPTQ and RTN: W4A8 and W8A8, in groups of 64 or more that each have a scale and a zero point.
//
// Activations are rounded to int8 in blocks of 64, each with its own scale. A tile's sums stay in registers for a
// block. They are exact integers, so every instruction set gives the same bits.

#include "matmul/integer_panels.h"
#include "matmul/long_products.h"

namespace NYBBLE_ISA {
namespace {

constexpr int kTileRows = kRegisters == 32 ? 12 : 4;

template <int kBits, typename Method = Direct>
struct LongBlocks {
  template <int kRows>
  static void multiply_tile(const PackedWeight& weight, const uint8_t* panel, const int8_t* x, Totals& totals) {
    const int64_t group_size = weight.group_size;
    clear<kRows>(totals);
    for (int64_t left = weight.format.length; left > 0; left -= group_size) {
      const uint8_t* header = panel;
      prefetch(header, 0, kStepBytes);
      panel += kStepBytes;
      for (int64_t k = 0; k < group_size; k += kLongBlock) {
        const auto* blocks = reinterpret_cast<const BlockHeader*>(x + kRows * kLongBlock);
        Ints sums[kRows][kColumns];
        multiply_block<kBits>(Method{}, panel, x, blocks, sums);
        const Scaling group[kColumns] = {scale_with_zero(header, 0), scale_with_zero(header, 1)};
        NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
          const Floats scale = splat(blocks[r].scale), sum = splat(blocks[r].sum);
          NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
            // These are integers below 2^24, so floats hold them exactly.
            const Floats product = multiply_add(splat(kCentre<kBits>) - group[c].zero, sum, to_floats(sums[r][c]));
            totals[r][c] = multiply_add(product, group[c].scale * scale, totals[r][c]);
          }
        }
        panel += kLongBlock / kShortBlock * block_bytes(kBits);
        x += kRows * (kLongBlock + sizeof(BlockHeader));
      }
    }
  }
};

}  // namespace

void use_long_blocks(PackedWeight& weight) {
  TileFormat& format = weight.format;
  format.rounded = true, format.block = kLongBlock, format.tile_rows = kTileRows;
  const bool is_nibbles = weight.integers.bits == 4;
  weight.kernel =
      is_nibbles ? multiply_any_tile<LongBlocks<4>, kTileRows> : multiply_any_tile<LongBlocks<8>, kTileRows>;
#ifdef __AVX512VNNI__
  if (is_nibbles && __builtin_cpu_is("amd")) weight.kernel = multiply_any_tile<LongBlocks<4, Winograd>, kTileRows>;
#endif
}

}  // namespace NYBBLE_ISA
