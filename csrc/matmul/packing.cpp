// Weight packing into the panels that integer_panels.h describes.
//
// Billions of codes pass through here at every start, so they are read where they lie in the file, still packed.

#include "matmul/integer_panels.h"

namespace NYBBLE_ISA {
namespace {

// One item's share, if a row of the file has all the outputs: a few cache lines from each of some rows.
constexpr int64_t kStripOutputs = 512, kStripRows = 128;

// Each reader below writes the codes of a block of 32 inputs, for `width` outputs from `first` on. kIsByOutput says
// whether it is an output's codes that lie together in the file.

using Quads = uint32_t[kQuads][kPanel];  // A byte for each code.

template <int kBits>
NYBBLE_INLINE void write_plane(const Quads& quads, int lowest_bit, uint32_t* __restrict to) {
  constexpr int kPerByte = 8 / kBits;
  NYBBLE_UNROLL for (int step = 0; step < kBits; ++step) {
    NYBBLE_UNROLL for (int n = 0; n < kPanel; n += kLanes) {
      Ints bytes = {};
      NYBBLE_UNROLL for (int j = 0; j < kPerByte; ++j) {
        const Ints codes = shift_right(load_ints(quads[step * kPerByte + j] + n), lowest_bit);
        bytes = bytes | shift_left(codes & splat(static_cast<int32_t>(0x01010101u * ((1 << kBits) - 1))), j * kBits);
      }
      std::memcpy(to + step * kPanel + n, &bytes, sizeof bytes);
    }
  }
}

void write_planes(int code_bits, const Quads& quads, uint32_t* to) {
  with_bits(code_bits, [&](auto bits) {
    constexpr int kLow = low_plane_bits(bits());
    write_plane<kLow>(quads, 0, to);
    if constexpr (kLow < bits()) write_plane<bits() - kLow>(quads, kLow, to + kLow * kPanel);
  });
}

struct FromBytes {
  static constexpr bool kIsByOutput = false;
  const uint8_t* codes;
  int64_t outputs;
  int bits;

  NYBBLE_INLINE void operator()(int64_t block, int64_t first, int64_t width, uint32_t* to) const {
    alignas(kCacheLine) Quads quads = {};
    for (int quad = 0; quad < kQuads; ++quad) {
      const uint8_t* from = codes + (block * kShortBlock + 4 * quad) * outputs + first;
      for (int64_t n = 0; n < width; ++n) {
        NYBBLE_UNROLL for (int j = 0; j < 4; ++j) quads[quad][n] |= uint32_t{from[j * outputs + n]} << 8 * j;
      }
    }
    write_planes(bits, quads, to);
  }
};

// GGUF's blocks. In a plane whose runs are of whole words, a quad has one word, and only needs shifting. A plane of
// single bits in runs of 1 has a quad in each nibble.
class FromBlocks {
 public:
  static constexpr bool kIsByOutput = true;

  FromBlocks(const BlockCodes& codes, int bits) : codes_(codes), bits_(bits) {
    for (int64_t k = 0; k < codes.block_size; k += 4) {
      for (const auto& [offset, bits, run] : codes.planes) {
        const int64_t per_byte = 8 / bits, byte = k / (run * per_byte) * run + k % run;
        places_.push_back({offset + byte / 4 * 4, static_cast<int>(byte % 4 * 8 + k / run % per_byte * bits)});
      }
    }
  }

  NYBBLE_INLINE void operator()(int64_t block, int64_t first, int64_t width, uint32_t* to) const {
    const uint32_t per_block = codes_.block_size / kShortBlock, planes = codes_.planes.size();
    const int64_t start = static_cast<uint32_t>(block) / per_block * codes_.block_bytes;
    const Place* places = &places_[static_cast<uint32_t>(block) % per_block * kQuads * planes];
    alignas(kCacheLine) Quads quads = {}, words;
    if (width < kPanel) std::memset(words, codes_.is_signed ? 0x80 : 0, sizeof words);  // Code 0.
    int lowest_bit = 0;
    for (const BitPlane& plane : codes_.planes) {
      int64_t offsets[kQuads];
      NYBBLE_UNROLL for (int quad = 0; quad < kQuads; ++quad) offsets[quad] = start + places[quad * planes].offset;
      for (int64_t n = 0; n < width; ++n) {
        const uint8_t* from = codes_.outputs[first + n];
        __builtin_prefetch(from + offsets[0] + 4 * kCacheLine);
        NYBBLE_UNROLL for (int quad = 0; quad < kQuads; ++quad) words[quad][n] = read<uint32_t>(from + offsets[quad]);
      }
      const uint32_t mask = 0x01010101u * ((1 << plane.bits) - 1), sign = codes_.is_signed ? 0x80808080 : 0;
      for (int quad = 0; quad < kQuads; ++quad) {
        const int shift = places[quad * planes].shift;
        for (int n = 0; n < kPanel; n += kLanes) {
          Ints word = shift_right(load_ints(words[quad] + n), shift);
          if (plane.run == 1) {
            word = word & splat(0xF);
            word = word | shift_left(word, 7) | shift_left(word, 14) | shift_left(word, 21);
          }
          word = (word ^ splat(static_cast<int32_t>(sign))) & splat(static_cast<int32_t>(mask));
          word = shift_left(word, lowest_bit) | load_ints(quads[quad] + n);
          std::memcpy(quads[quad] + n, &word, sizeof word);
        }
      }
      lowest_bit += plane.bits, ++places;
    }
    write_planes(bits_, quads, to);
  }

 private:
  struct Place {
    int64_t offset;  // Of a word in the file's block.
    int shift;
  };

  const BlockCodes& codes_;
  const int bits_;
  std::vector<Place> places_;  // For each quad of a file's block, in each plane.
};

// Exchanges the bits of `mask` with those that lie `distance` above them.
NYBBLE_INLINE uint32_t exchange_bits(uint32_t word, uint32_t mask, int distance) {
  const uint32_t difference = (word ^ word >> distance) & mask;
  return word ^ difference ^ difference << distance;
}

template <int kBits, bool kTransposed>
struct FromRows {
  static constexpr bool kIsByOutput = kTransposed;
  const uint32_t* words;
  int64_t stride;

  NYBBLE_INLINE void operator()(int64_t block, int64_t first, int64_t width, uint32_t* __restrict to) const {
    for (int64_t step = block * kBits; step < (block + 1) * kBits; ++step, to += kPanel) {
      for (int64_t n = 0; n < width; ++n) {
        const uint32_t word = kTransposed ? words[(first + n) * stride + step] : words[step * stride + first + n];
        // Nibbles 0 1 2 3 4 5 6 7 become 0 1 4 5 2 3 6 7, and then 0 4 1 5 2 6 3 7.
        to[n] = kBits == 8 ? word : exchange_bits(exchange_bits(word, 0x0000FF00, 8), 0x00F000F0, 4);
      }
    }
  }
};

struct FromInterleavedColumns {
  static constexpr bool kIsByOutput = false;
  using Eight = uint32_t __attribute__((vector_size(32)));
  const uint32_t* words;
  int64_t stride;

  // Each lane shifts its own output's nibble out of the same word.
  NYBBLE_INLINE void operator()(int64_t block, int64_t first, int64_t width, uint32_t* __restrict to) const {
    constexpr Eight kPlaces = {0, 16, 4, 20, 8, 24, 12, 28};
    for (int64_t row = block * kShortBlock; row < (block + 1) * kShortBlock; row += 8, to += kPanel) {
      const uint32_t* from = words + row * stride + first / 8;
      for (int64_t n = 0; n < width; n += 8, ++from) {
        Eight lanes = {};
        NYBBLE_UNROLL for (int j = 0; j < 8; ++j) lanes |= (from[j * stride] >> kPlaces & 0xF)
                                                           << (j % 4 * 8 + j / 4 * 4);
        std::memcpy(to + n, &lanes, sizeof lanes);
      }
    }
  }
};

// Copies one group's or super-block's values for `width` outputs from `first` on.
template <typename T>
NYBBLE_INLINE void copy_values(const Factors& factors, int64_t group, int64_t first, int64_t width, void* to) {
  const int64_t stride = factors.output_stride;
  const T* from = static_cast<const T*>(factors.data) + group * factors.group_stride + first * stride;
  if (stride == 1) return static_cast<void>(std::memcpy(to, from, width * sizeof(T)));
  _Pragma("GCC unroll 8") for (int64_t n = 0; n < width; ++n) static_cast<T*>(to)[n] = from[n * stride];
}

// Returns where a group's headers end.
uint8_t* write_headers(const IntegerShape& shape, const GroupFactors& factors, int64_t group, int64_t first,
                       int64_t width, uint8_t* to) {
  const auto write = [&](const Factors& values, ScaleType type, int64_t row) {
    const int size = size_of(type);
    (size == 1   ? copy_values<uint8_t>
     : size == 2 ? copy_values<uint16_t>
                 : copy_values<uint32_t>)(values, row, first, width, to);
    to += size * kPanel;
  };
  if (shape.super_groups != 0 && group % shape.super_groups == 0) {
    write(factors.super_scales, shape.super_type, group / shape.super_groups);
    if (shape.has_offsets) write(factors.super_offsets, shape.super_type, group / shape.super_groups);
  }
  auto* const words = reinterpret_cast<uint32_t*>(to);
  write(factors.scales, shape.scale_type, group);
  if (shape.scale_type == ScaleType::kWithZero) {
    uint8_t zeros[kPanel] = {};
    copy_values<uint8_t>(factors.zeros, group, first, width, zeros);
    // 16-bit scales lose nothing here, and float32 ones are rounded to one part in 65,536.
    for (int n = 0; n < kPanel; ++n) words[n] = ((words[n] + 0x80) & ~0xFFu) | zeros[n];
  }
  if (shape.has_offsets) write(factors.offsets, shape.scale_type, group);
  return to;
}

template <typename Reader>
void pack_with(Pool& pool, const IntegerShape& shape, const Reader& read_block, const GroupFactors& factors,
               uint8_t* packed) {
  const int64_t panel_bytes = group_start(shape, shape.groups), size = shape.group_size;
  const auto pack_groups = [&](int64_t begin, int64_t end, int64_t first,
                               int64_t width) __attribute__((always_inline)) {
    uint8_t* to = packed + first / kPanel * panel_bytes + group_start(shape, begin);
    if (width < kPanel) std::memset(to, 0, group_start(shape, end) - group_start(shape, begin));
    for (int64_t group = begin; group < end; ++group) {
      to = write_headers(shape, factors, group, first, width, to);
      for (int64_t block = group * size / kShortBlock; block < (group + 1) * size / kShortBlock; ++block) {
        read_block(block, first, width, reinterpret_cast<uint32_t*>(to));
        to += block_bytes(shape.bits);
      }
    }
  };
  const int64_t outputs = Reader::kIsByOutput ? kPanel : kStripOutputs;
  const int64_t groups = Reader::kIsByOutput ? shape.groups : divide_up(kStripRows, size);
  const int64_t runs = divide_up(shape.groups, groups);
  // Neighbouring items write the same pages, so that two threads seldom ask the system for one page together.
  pool.for_each(divide_up(shape.outputs, outputs) * runs, 2, [&](int64_t item) {
    const int64_t begin = item % runs * groups, end = std::min(begin + groups, shape.groups);
    int64_t first = item / runs * outputs;
    const int64_t last = std::min(first + outputs, shape.outputs);
    for (; first + kPanel <= last; first += kPanel) pack_groups(begin, end, first, kPanel);
    if (first < last) pack_groups(begin, end, first, last - first);
  });
}

}  // namespace

void pack_integers(Pool& pool, const IntegerShape& shape, PackedCodes codes, const GroupFactors& factors,
                   uint8_t* packed) {
  const auto pack = [&](auto reader) { pack_with(pool, shape, reader, factors, packed); };
  const auto* words = static_cast<const uint32_t*>(codes.data);
  const int64_t outputs = shape.outputs, length = shape.words_an_output();
  switch (codes.layout) {
    case CodeLayout::kBytes:
      return pack(FromBytes{static_cast<const uint8_t*>(codes.data), outputs, shape.bits});
    case CodeLayout::kRows:
      return shape.bits == 4 ? pack(FromRows<4, false>{words, outputs}) : pack(FromRows<8, false>{words, outputs});
    case CodeLayout::kTransposedRows:
      return shape.bits == 4 ? pack(FromRows<4, true>{words, length}) : pack(FromRows<8, true>{words, length});
    case CodeLayout::kInterleavedColumns:
      return pack(FromInterleavedColumns{words, outputs / 8});
  }
}

void pack_integers(Pool& pool, const IntegerShape& shape, const BlockCodes& codes, const GroupFactors& factors,
                   uint8_t* packed) {
  pack_with(pool, shape, FromBlocks(codes, shape.bits), factors, packed);
}

}  // namespace NYBBLE_ISA
