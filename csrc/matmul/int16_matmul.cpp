// GEMM in 16-bit integers, which x86 multiplies up to twice as fast as floats. It serves float, FP8 and NF4 weights,
// and 8-bit integers where there is no dot product of bytes.
//
// It is weight-stationary: a block's weights are decoded once, and stay in the first-level cache while they meet every
// row of a tall tile. A block's sum is an exact integer, so every tile size and instruction set gives the same bits.

#include <numeric>

#include "matmul/int16_panels.h"

namespace NYBBLE_ISA {
namespace {

constexpr int kRowsAtOnce = kRegisters == 32 ? 12 : kHasVnni ? 5 : 4;
constexpr int kFewRows = kRegisters == 32 ? 6 : 4;  // So many use each weight as it is decoded.

// Some rows' share of one block of a tile.
struct Int16Rows {
  const int16_t* codes;
  const Int16Header* headers;

  NYBBLE_INLINE Int16Rows from(int64_t row) const { return {codes + row * kInt16Block, headers + row}; }
  NYBBLE_INLINE Ints pair(int row, int k) const { return splat(read<int32_t>(codes + row * kInt16Block + k)); }
};

template <int kRows>
NYBBLE_INLINE void add_quad(const QuadPairs& w, Int16Rows x, int k, Ints (&sums)[kRows][kColumns]) {
  NYBBLE_UNROLL for (int i = 0; i < 2; ++i) {
    NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
      const Ints inputs = x.pair(r, k + 2 * i);
      NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) sums[r][c] = multiply_add(inputs, w[i][c], sums[r][c]);
      keep_order(sums[r][0]), keep_order(sums[r][1]);
    }
  }
}

// The same, where the first kWinograd columns take Winograd's inner product, which long_products.h explains.
template <int kWinograd, int kRows>
NYBBLE_INLINE void add_crossed_quad(const QuadPairs& w, Int16Rows x, int k, Ints (&sums)[kRows][kColumns]) {
  NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
    const Ints x1 = x.pair(r, k), x2 = x.pair(r, k + 2);
    NYBBLE_UNROLL for (int c = kColumns - 1; c >= 0; --c) {
      if (c < kWinograd) {
        sums[r][c] = multiply_add(add_shorts(x1, w[1][c]), add_shorts(x2, w[0][c]), sums[r][c]);
      } else {
        sums[r][c] = multiply_add(x2, w[1][c], multiply_add(x1, w[0][c], sums[r][c]));
      }
      keep_order(sums[r][c]);
    }
  }
}

template <int kRows>
NYBBLE_INLINE void add_sums(const Ints (&sums)[kRows][kColumns], const Floats (&scales)[kColumns], Int16Rows x,
                            Floats (*totals)[kColumns]) {
  NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
    NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
      totals[r][c] = multiply_add(to_floats(sums[r][c]), scales[c] * splat(x.headers[r].scale), totals[r][c]);
    }
  }
}

// A tile's next block, past which it moves `tile`.
NYBBLE_INLINE Int16Rows next_rows(const int8_t*& tile, int64_t rows) {
  const auto* codes = reinterpret_cast<const int16_t*>(tile);
  const auto* headers = reinterpret_cast<const Int16Header*>(codes + rows * kInt16Block);
  tile = reinterpret_cast<const int8_t*>(headers + rows);
  return {codes, headers};
}

// Calls visit(block, rows of the tile) for each block of a panel.
template <typename Form, typename Visit>
NYBBLE_INLINE void for_each_block(const PackedWeight& weight, const uint8_t* panel, const int8_t* tile, int64_t rows,
                                  const Visit& visit) {
  BlockReader<Form> reader(weight, panel);
  Int16Block<Form> block{};
  for (int64_t left = weight.format.length, size = weight.format.block; left > 0; left -= size) {
    block.count = divide_up(std::min(left, size), kShortBlock);
    reader.read(block);
    visit(block, next_rows(tile, rows));
  }
}

template <typename Form>
struct FewRows {
  template <int kRows>
  static void multiply_tile(const PackedWeight& weight, const uint8_t* panel, const int8_t* tile, Totals& totals) {
    for_each_block<Form>(
        weight, panel, tile, kRows, [&](const auto& block, Int16Rows x) __attribute__((always_inline)) {
          Ints sums[kRows][kColumns] = {};
          _Pragma("GCC unroll 1") for (int p = 0; p < block.count; ++p) {
            const typename Form::Part part = block.parts[p];
            const Int16Rows own{x.codes + p * kShortBlock, x.headers};
            NYBBLE_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
              BlockReader<Form>::fetch_ahead(part.codes, quad * Form::kQuadBytes, (quad + 1) * Form::kQuadBytes);
              QuadPairs weights;
              part.decode(weight, quad, weights);
              add_quad(weights, own, 4 * quad, sums);
            }
          }
          add_sums(sums, block.scales, x, totals.rows);
        });
  }
};

// A lone row meets several panels, a quad of each in turn.
template <typename Form>
void multiply_streams(const PackedWeight& weight, const Streams& streams, const int8_t* tile, int, Totals& totals) {
  const auto& panels = streams.panels;
  BlockReader<Form> readers[kStreams] = {
      {weight, panels[0]}, {weight, panels[1]}, {weight, panels[2]}, {weight, panels[3]}};
  Int16Block<Form> blocks[kStreams] = {};
  clear<kStreams>(totals);
  for (int64_t left = weight.format.length, size = weight.format.block; left > 0; left -= size) {
    const int count = divide_up(std::min(left, size), kShortBlock);
    const Int16Rows x = next_rows(tile, 1);
    NYBBLE_UNROLL for (int s = 0; s < kStreams; ++s) blocks[s].count = count, readers[s].read(blocks[s]);
    Ints sums[kStreams][1][kColumns] = {};
    _Pragma("GCC unroll 1") for (int p = 0; p < count; ++p) {
      _Pragma("GCC unroll 2") for (int quad = 0; quad < kQuads; ++quad) {
        NYBBLE_UNROLL for (int s = 0; s < kStreams; ++s) {
          const auto& part = blocks[s].parts[p];
          BlockReader<Form>::fetch_ahead(part.codes + quad * Form::kQuadBytes, 0, Form::kQuadBytes);
          QuadPairs weights;
          part.decode(weight, quad, weights);
          add_quad(weights, x, p * kShortBlock + 4 * quad, sums[s]);
        }
      }
    }
    NYBBLE_UNROLL for (int s = 0; s < kStreams; ++s) add_sums(sums[s], blocks[s].scales, x, totals.rows + s);
  }
}

struct DecodedBlock {
  const uint8_t* quads;  // As Shorts has them.
  int count;
  Floats scales[kColumns];
  Ints terms[kColumns];  // Winograd's third term.
};

// Meanwhile, it fetches the next rows, and bytes that lie `stride` apart from `ahead` on.
template <int kWinograd, int kRows>
NYBBLE_OUTLINE void add_rows(const DecodedBlock& block, Int16Rows x, const uint8_t* ahead, int64_t stride,
                             Floats (*totals)[kColumns]) {
  Ints sums[kRows][kColumns];
  NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
    NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
      sums[r][c] = c < kWinograd ? subtract(splat(x.headers[r].winograd_start), block.terms[c]) : Ints{};
    }
  }
  const int16_t* next_rows = x.codes + kRows * kInt16Block;
  _Pragma("GCC unroll 1") for (int p = 0; p < block.count; ++p, next_rows += kRows * kShortBlock) {
    const uint8_t* quads = block.quads + p * kQuads * Shorts::kQuadBytes;
    const Int16Rows own{x.codes + p * kShortBlock, x.headers};
    NYBBLE_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      NYBBLE_UNROLL for (int i = 0; i < kLanes / 8; ++i) __builtin_prefetch(std::exchange(ahead, ahead + stride));
      NYBBLE_UNROLL for (int r = quad; r < kRows; r += kQuads) __builtin_prefetch(next_rows + r * kShortBlock);
      QuadPairs weights;
      Shorts::load(quads, quad, weights);
      kWinograd == 0 ? add_quad(weights, own, 4 * quad, sums)
                     : add_crossed_quad<kWinograd>(weights, own, 4 * quad, sums);
    }
  }
  add_sums(sums, block.scales, x, totals);
}

template <typename Form, int kWinograd>
void multiply_rows(const PackedWeight& weight, const uint8_t* panel, const int8_t* tile, int rows, Totals& totals) {
  constexpr int kBlockBytes = kMostParts * kQuads * Form::kQuadBytes, kFetches = kMostParts * kQuads * kLanes / 8;
  const Tiling tiling(rows, kRowsAtOnce);
  const int64_t stride = divide_up(kBlockBytes + kMostParts * kScaleBytes, tiling.tiles * kFetches);
  for_each_block<Form>(weight, panel, tile, rows, [&](const auto& block, Int16Rows x) __attribute__((always_inline)) {
    constexpr bool kIsDecoded = std::is_same_v<Form, Shorts>;
    QuadPairs buffer[kMostParts][kQuads];
    Ints terms[kColumns] = {};
    _Pragma("GCC unroll 1") for (int p = 0; p < block.count; ++p) {
      const typename Form::Part part = block.parts[p];
      NYBBLE_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
        QuadPairs weights;
        part.decode(weight, quad, weights);
        NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
          if (!kIsDecoded) buffer[p][quad][0][c] = weights[0][c], buffer[p][quad][1][c] = weights[1][c];
          if (c < kWinograd) terms[c] = multiply_add(weights[0][c], weights[1][c], terms[c]);
        }
      }
    }
    const DecodedBlock decoded{kIsDecoded ? block.parts[0].codes : reinterpret_cast<const uint8_t*>(buffer),
                               block.count,
                               {block.scales[0], block.scales[1]},
                               {terms[0], terms[1]}};
    const uint8_t* ahead = block.parts[0].codes + kBlockBytes;
    for (int64_t i = 0; i < tiling.tiles; ++i, ahead += kFetches * stride) {
      with_constant<kRowsAtOnce>(tiling.size(i), [&](auto count) __attribute__((always_inline)) {
        add_rows<kWinograd, count()>(decoded, x.from(tiling.start(i)), ahead, stride, totals.rows + tiling.start(i));
      });
    }
  });
}

template <typename Form>
void multiply(const PackedWeight& weight, const uint8_t* panel, const int8_t* tile, int rows, Totals& totals) {
  clear(totals, rows);
  if (rows <= kFewRows) return multiply_any_tile<FewRows<Form>, kFewRows>(weight, panel, tile, rows, totals);
  // Without VNNI, Winograd's form takes as many instructions, but leaves the multiplying units half as busy.
  constexpr int kWinograd = kHasVnni ? 1 : kColumns;
  if (rows >= 16 && is_amd()) return multiply_rows<Form, kWinograd>(weight, panel, tile, rows, totals);
  multiply_rows<Form, 0>(weight, panel, tile, rows, totals);
}

template <typename Form>
void use(PackedWeight& weight, int block) {
  TileFormat& format = weight.format;
  format.bits = 16, format.block = block, format.most_norm = 0x1p31f / Form::kMostNorm;
  format.tile_rows = tall_tile_rows(format);
  weight.kernel = multiply<Form>;
  if constexpr (!std::is_same_v<Form, TableCodes>)
    weight.stream_kernel = multiply_streams<Form>, weight.streamed_rows = 1;
}

}  // namespace

void use_int16(PackedWeight& weight) {
  if (!weight.integers.table) return use<ByteCodes>(weight, kInt16Block);
  for (int code = 0; code < 16; ++code) {
    const int32_t value = to_int(std::nearbyint((*weight.integers.table)[code] * TableCodes::stretch(weight)));
    weight.byte_table[code] = value & 0xFF, weight.byte_table[16 + code] = value >> 8 & 0xFF;
  }
  use<TableCodes>(weight, kInt16Block);
}

int64_t packed_bytes(const Int16Shape& shape) {
  return divide_up(shape.outputs, kPanel) * group_start(shape, shape.groups());
}

PackedWeight int16_weight(const Int16Shape& shape, const uint8_t* packed, const float* bias) {
  PackedWeight weight{packed, group_start(shape, shape.groups()), shape.inputs, shape.outputs, shape.group_size, bias};
  weight.format.length = shape.inputs;
  const int block = shape.groups() == 1 ? kInt16Block : std::gcd<int64_t>(shape.group_size, kInt16Block);
  shape.is_fp8 ? use<Fp8Codes>(weight, block) : use<Shorts>(weight, block);
  weight.dequantize = shape.is_fp8 ? dequantize_fp8_codes : nullptr;
  return weight;
}

}  // namespace NYBBLE_ISA
