#include "matmul/tiles.h"

#include "runtime/scratch.h"

namespace NYBBLE_ISA {
namespace {

constexpr float kLowestCode = -127;

constexpr float highest_code(int weight_bits) { return weight_bits <= kWinogradWidth ? 128 - (1 << weight_bits) : 127; }

const float* gather(const float* x, const int32_t* order, int64_t length) {
  static thread_local Scratch<float> scratch;
  float* const gathered = scratch.reserve(length);
  for (int64_t i = 0; i < length; ++i) gathered[i] = order[i] < 0 ? 0.0f : x[order[i]];
  return gathered;
}

// The value that is to have the lowest code. Floats are compared as integers, where NaN is the largest, so that it
// reaches the scale.
template <int kBlock>
NYBBLE_INLINE float lowest_value(const float* values, float highest) {
  const auto larger = [](Floats a, Floats b) { return (Floats)max((Ints)a, (Ints)b); };
  Floats above = splat(1e-30f), below = above;
  for (int i = 0; i < kBlock; i += kLanes) {
    above = larger(above, load(values + i));
    below = larger(below, (Floats)(load_ints(values + i) ^ splat(INT32_MIN)));
  }
  // One fold serves both.
  const Floats both = larger(shuffle_fours<0b01000100>(above, below), shuffle_fours<0b11101110>(above, below));
  const Four sides = fold_to_four(larger(both, shuffle_fours<0b10110001>(both, both)), larger);
  const float up = sides[0], down = sides[2];
  const auto [shorter, longer] = std::minmax({read<int32_t>(&up), read<int32_t>(&down)});
  const float magnitude = std::max(read<float>(&longer), read<float>(&shorter) * (-kLowestCode / highest));
  return std::copysign(magnitude, up - down);
}

#ifdef __AVX512VNNI__
// The row's terms in Winograd's inner product are these, times the codes plus 128.
NYBBLE_INLINE Ints four_later(Ints codes) { return _mm512_maskz_shuffle_i32x4(0x0F0F, codes, codes, 0b10110001); }
#endif

void quantize_long_block(const float* values, int8_t* codes, BlockHeader* header) {
  const float lowest = lowest_value<kLongBlock>(values, highest_code(4));
  const Floats inverse = splat(kLowestCode / lowest);
  Ints sum = {};
  [[maybe_unused]] Ints crossed = {};
  for (int i = 0; i < kLongBlock; i += kLanes) {
    const Ints rounded = round_to_ints(load(values + i) * inverse);
    store_as_bytes(codes + i, rounded);
    sum = add(sum, rounded);
#ifdef __AVX512VNNI__
    crossed = multiply_add(add(rounded, splat(128)), four_later(rounded), crossed);
#endif
  }
  const auto fours = fold_to_four(to_floats(sum), [](Floats a, Floats b) { return a + b; });
  const float front = fours[0] + fours[1], back = fours[2] + fours[3];
  // A value that is not finite puts the sums out of range.
#ifdef __AVX512VNNI__
  header->start = to_int(-sum_of(to_floats(crossed)));
#else
  const int16_t halves[] = {static_cast<int16_t>(to_int(-8 * front)), static_cast<int16_t>(to_int(-8 * back))};
  header->start = read<int32_t>(halves);
#endif
  header->scale = lowest / kLowestCode;
  header->sum = front + back;
}

template <int kGroups>
NYBBLE_INLINE void quantize_short_block(const TileFormat& format, const float* values, int8_t* codes,
                                        ShortHeader<kGroups>* header) {
  constexpr int kSize = kShortBlock / kGroups;
  const float lowest = lowest_value<kShortBlock>(values, highest_code(format.weight_bits));
  const Floats inverse = splat(kLowestCode / lowest);
  const float exact_scale = lowest / kLowestCode;
  const int32_t shortened = read<int32_t>(&exact_scale) & ~3;  // The magic number has two significant bits.
  const float scale = read<float>(&shortened);
  header->scale = scale, header->unmagic = -kMagicNumber * scale;
  NYBBLE_UNROLL for (int g = 0; g < kGroups; ++g) {
    Floats sum = {}, crossed = {};  // These are integers below 2^24, so floats hold them exactly.
    NYBBLE_UNROLL for (int i = g * kSize; i < (g + 1) * kSize; i += kLanes) {
      const Ints rounded = round_to_ints(load(values + i) * inverse);
      store_as_bytes(codes + i, rounded);
      sum += to_floats(rounded);
#ifdef __AVX512VNNI__
      crossed = multiply_add(to_floats(rounded) + splat(128.0f), to_floats(four_later(rounded)), crossed);
#endif
    }
    float zero = format.zero_point;
#ifdef __aarch64__
    if (format.weight_bits == 8) zero -= 128;
#endif
    const Floats start = sum * splat(-zero);
    const Four all = sums_of({sum, start, start - crossed, Floats{}});
    const uint32_t magic = kGroups == 1 ? read<uint32_t>(&kMagicNumber) : 0;
    const auto as_start = [=](float value) { return static_cast<int32_t>(magic + to_int(value)); };
    header->groups[g] = {all[0] * scale, as_start(all[1]), as_start(all[2])};
  }
}

void quantize_int16_block(const float* values, int64_t count, float most_norm, int16_t* codes, Int16Header* header) {
  float padded[kInt16Block];
  if (count < kInt16Block) {
    std::fill(std::copy_n(values, count, padded), std::end(padded), 0.0f);
    values = padded;
  }
  header->scale = int16_scale(values, most_norm);
  round_to_shorts(values, header->scale, codes);
  Ints crossed = {};  // Each quad counts twice.
  for (int i = 0; i < kInt16Block; i += 2 * kLanes) {
    const Floats pairs = (Floats)load(codes + i);
    crossed = multiply_add((Ints)pairs, (Ints)shuffle_fours<0b10110001>(pairs, pairs), crossed);
  }
  const float sum = fold((Floats)crossed, [](Floats a, Floats b) { return (Floats)add((Ints)a, (Ints)b); });
  header->winograd_start = -(read<int32_t>(&sum) / 2);
}

int64_t value_bytes(const TileFormat& format) {
  return (format.bits == 16 ? kInt16Block : format.block) * format.bits / 8;
}

int64_t header_bytes(const TileFormat& format) {
  if (format.bits > 8) return format.bits == 16 ? sizeof(Int16Header) : 0;
  return format.block == kLongBlock ? sizeof(BlockHeader)
         : format.groups == 1       ? sizeof(ShortHeader<1>)
                                    : sizeof(ShortHeader<2>);
}

int64_t block_bytes(const TileFormat& format) { return value_bytes(format) + header_bytes(format); }

}  // namespace

// The norm is bounded from a coarse rounding, whose squares add up exactly. So it cannot overflow, and every
// instruction set finds the same.
float int16_scale(const float* values, float most_norm) {
  constexpr float kCoarse = 255;
  constexpr float kRounding = 6;  // More than rounding can add to a block's norm.
  Floats magnitudes = splat(1e-30f), even = {}, odd = {};
  for (int i = 0; i < kInt16Block; i += kLanes) magnitudes = larger_magnitude(magnitudes, load(values + i));
  const float largest = fold(magnitudes, [](Floats a, Floats b) { return larger_magnitude(a, b); });
  const Floats inverse = splat(kCoarse / largest);
  for (int i = 0; i < kInt16Block; i += kLanes) {
    const Floats coarse = to_floats(round_to_ints(load(values + i) * inverse));
    even = std::exchange(odd, multiply_add(coarse, coarse, even));
  }
  const float norm = (std::sqrt(sum_of(even + odd)) + kRounding) / kCoarse;
  return largest * std::max(1 / Int16Header::kMostCode, norm / (most_norm - kRounding));
}

void round_to_shorts(const float* values, float scale, int16_t* codes) {
  const Floats inverse = splat(1 / scale);
  for (int i = 0; i < kInt16Block; i += kLanes) {
    const Floats scaled = load(values + i) * inverse;
    store_as_shorts(codes + i, round_to_ints(shuffle_fours<0b11011000>(scaled, scaled)));
  }
}

int64_t row_bytes(const TileFormat& format) { return divide_up(format.length, format.block) * block_bytes(format); }

int tall_tile_rows(const TileFormat& format) {
  return std::clamp<int64_t>(2 * kBandBytes / row_bytes(format) / 8 * 8, kMostTileRows / 2, kMostTileRows);
}

int64_t band_tiles(const TileFormat& format) {
  return std::max<int64_t>(divide_up(2 * kFloatTileRows, std::max(format.tile_rows, kFloatTileRows)),
                           kBandBytes / (format.tile_rows * row_bytes(format)));
}

int8_t* reserve_tiles(int64_t bytes) {
  static thread_local Scratch<int8_t> scratch;
  return scratch.reserve(bytes);
}

// Calls visit(first input, values, header) with the row's places in each block.
template <typename Visit>
NYBBLE_INLINE void Tiles::for_each_block(int64_t row, const Visit& visit) const {
  const int64_t tile = tiling.tile_of(row), index = row - tiling.start(tile), rows = tiling.size(tile);
  const int64_t length = format.length, step = format.block, size = value_bytes(format);
  const int64_t stride = rows * block_bytes(format), header = rows * size + index * header_bytes(format);
  int8_t* block = (*this)[tile];
  for (int64_t k = 0; k < length; k += step, block += stride) {
    visit(k, block + index * size, static_cast<void*>(block + header));
  }
}

void Tiles::prepare_row(int64_t row, const float* x) const {
  if (format.order != nullptr) x = gather(x, format.order, format.length);
  for_each_block(row, [x, format = format](int64_t k, int8_t* values, void* header) {
    const int64_t count = std::min<int64_t>(format.block, format.length - k);
    if (format.bits == 32) return widen(x + k, count, reinterpret_cast<float*>(values));
    if (format.bits == 16) {
      return quantize_int16_block(x + k, count, format.most_norm, reinterpret_cast<int16_t*>(values),
                                  static_cast<Int16Header*>(header));
    }
    if (format.block == kLongBlock) return quantize_long_block(x + k, values, static_cast<BlockHeader*>(header));
    if (format.groups == 1) return quantize_short_block(format, x + k, values, static_cast<ShortHeader<1>*>(header));
    quantize_short_block(format, x + k, values, static_cast<ShortHeader<2>*>(header));
  });
}

void Tiles::copy_row(int64_t row, const int8_t* prepared) const {
  // Copies of a constant size are inlined.
  const auto copy = [&](auto size, auto header_size) {
    for_each_block(row, [&](int64_t, int8_t* values, void* header) {
      std::memcpy(values, prepared, size());
      std::memcpy(header, prepared + size(), header_size());
      prepared += size() + header_size();
    });
  };
  if (format.bits == 32) return copy(constant<kFloatBlock * sizeof(float)>, constant<0>);
  if (format.bits == 16) return copy(constant<kInt16Block * sizeof(int16_t)>, constant<sizeof(Int16Header)>);
  if (format.block == kLongBlock) return copy(constant<kLongBlock>, constant<sizeof(BlockHeader)>);
  if (format.groups == 1) return copy(constant<kShortBlock>, constant<sizeof(ShortHeader<1>)>);
  copy(constant<kShortBlock>, constant<sizeof(ShortHeader<2>)>);
}

}  // namespace NYBBLE_ISA
