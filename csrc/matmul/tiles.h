// Activations, laid out for a product with packed weights.
//
// A tile is the rows that meet a panel in one pass over it, and is read front to back. For each block of inputs, it
// holds every row's values and then, if those are rounded to integers, every row's header.
#pragma once

#include "kernels.h"
#include "simd/vector.h"

namespace NYBBLE_ISA {

constexpr int kFloatBlock = 16;  // Whole vectors to copy, and constant offsets to broadcast from.
constexpr int kFloatTileRows = kRegisters == 32 ? 12 : 6;
constexpr int kMostTileRows = 128;
// The activations that share a scale when they are rounded to int8, and the most that do in int16.
constexpr int kLongBlock = 64, kShortBlock = 32, kInt16Block = 128;
constexpr int64_t kBandBytes = 256 << 10;

// For Winograd's inner product, a code leaves room for a weight of up to so many bits to be added to it. That costs
// next to nothing, since a scale may be negative: the block's largest magnitude always takes the longer side.
constexpr int kWinogradWidth = 5;

// Of a long block.
struct BlockHeader {
  float scale;
  float sum;      // Of the codes, so that zero points can be accounted for after multiplying.
  int32_t start;  // What the row's sums start from, on x86. long_products.h says why.
};

// Adding a small integer to the bits of this float adds it to the float. So a sum that starts from these bits needs no
// conversion, and one multiply-add both scales it and takes the magic number away again.
constexpr float kMagicNumber = 0x1.8p23f;

struct GroupSums {
  float sum;  // Of the rounded activations, for offsets.
  // What the row's sums start from, by each way of multiplying in short_products.h. They make up for the weights' zero
  // point, and if a block is one group, they include the magic number.
  int32_t start, winograd_start;
};

template <int kGroups>
struct ShortHeader {
  float scale, unmagic;  // The second is exactly -kMagicNumber * scale.
  GroupSums groups[kGroups];
};

// A block of int16 always has room for kInt16Block codes. They leave room for Winograd's inner product to add a weight.
struct Int16Header {
  static constexpr float kMostCode = INT16_MAX / 2;
  float scale;
  int32_t winograd_start;  // Less the row's term.
};

inline TileFormat float_format(int64_t inputs) { return {32, kFloatBlock, kFloatTileRows, inputs, nullptr}; }

// Where input k of a float tile's first row is. The other rows follow, kFloatBlock apart.
NYBBLE_INLINE const float* float_input(const int8_t* tile, int rows, uint64_t k) {
  return reinterpret_cast<const float*>(tile) + k / kFloatBlock * kFloatBlock * rows + k % kFloatBlock;
}

// The least scale under which a block's codes are in range, and have a Euclidean norm under `most_norm`.
float int16_scale(const float* values, float most_norm);
// Of each four codes, the second and the third change places.
void round_to_shorts(const float* values, float scale, int16_t* codes);

int64_t row_bytes(const TileFormat& format);

// For a weight-stationary kernel, which keeps its totals in memory.
int tall_tile_rows(const TileFormat& format);

// A band is the tiles that meet one panel after another, and so should stay in the second-level cache.
int64_t band_tiles(const TileFormat& format);

// The calling thread's scratch buffer for tiles, which every product shares.
int8_t* reserve_tiles(int64_t bytes);

// Some rows, dealt into tiles that lie end to end.
class Tiles {
 public:
  Tiles(const TileFormat& format, int64_t rows, int8_t* data)
      : format(format), tiling(rows, format.tile_rows), data_(data), row_bytes_(row_bytes(format)) {}

  int8_t* operator[](int64_t tile) const { return data_ + tiling.start(tile) * row_bytes_; }

  void prepare_row(int64_t row, const float* x) const;
  // The same for less, from a tile of one row in this format.
  void copy_row(int64_t row, const int8_t* prepared) const;

  const TileFormat& format;
  const Tiling tiling;

 private:
  template <typename Visit>
  void for_each_block(int64_t row, const Visit& visit) const;

  int8_t* const data_;
  const int64_t row_bytes_;
};

}  // namespace NYBBLE_ISA
