// How weights are decoded into 16-bit integers, and how float and FP8 weights lie in panels for that.
//
// A block of up to 128 products is summed in 32 bits. By the Cauchy-Schwarz inequality, that cannot overflow if the
// Euclidean norms of its weights and its activations multiply to less than 2^31. So each side is scaled by its norm,
// and keeps several more bits than its largest magnitude alone would allow.
//
// A quad of inputs decodes into two pairs for each output: its first and third weights, and its second and fourth. A
// float or FP8 panel is, for each group, kPanel scales and then its quads. Inputs are padded to a multiple of 32.
#pragma once

#include "matmul/integer_panels.h"

namespace NYBBLE_ISA {

constexpr int kScaleBytes = kPanel * sizeof(float);
constexpr int kMostParts = kInt16Block / kShortBlock;  // A part of a block is 32 inputs.
constexpr float kFullNorm = 186000;                    // Of a block whose codes are all the largest.

using QuadPairs = Ints[2][kColumns];

// Each form below has a Part, whose decode(weight, quad, pairs) gives the weights of its quads.

// Floats that were rounded as they were packed.
struct Shorts {
  static constexpr int kQuadBytes = sizeof(QuadPairs);
  static constexpr float kMostNorm = 65000;

  NYBBLE_INLINE static void load(const uint8_t* quads, int quad, QuadPairs& pairs) {
    NYBBLE_UNROLL for (int i = 0; i < 2 * kColumns; ++i) {
      pairs[i / kColumns][i % kColumns] = load_ints(quads + quad * kQuadBytes + i * kVectorBytes);
    }
  }

  struct Part {
    const uint8_t* codes;
    NYBBLE_INLINE void decode(const PackedWeight&, int quad, QuadPairs& pairs) const { load(codes, quad, pairs); }
  };
};

// E4M3 codes, each rotated left by one bit. So the low nibble has the fraction and the sign, and the high one has the
// exponent. Their lookups multiply to 32 times the code's value, rounded to nearest. That is exact from 1/4 up, and
// packing raises each group's exponents until its largest value is at least 256.
struct Fp8Codes {
  static constexpr int kQuadBytes = 2 * kVectorBytes;
  static constexpr float kMostNorm = kFullNorm, kUnits = 32;

  // Of a weight in its group, as interleave_bytes orders them.
  static constexpr int64_t place_of(int output, int64_t k) {
    const int in_vector = output % kLanes / 4 * 16 + output / kLanes * 8 + output % 4 * 2;
    return (k >> 2) * kQuadBytes + (k & 1) * kVectorBytes + in_vector + (k >> 1 & 1);
  }

  struct Part {
    const uint8_t* codes;
    NYBBLE_INLINE void decode(const PackedWeight&, int quad, QuadPairs& pairs) const {
      static constexpr uint8_t kSigned[16] = {64, 192, 72,  184, 80,  176, 88,  168,
                                              96, 160, 104, 152, 112, 144, 120, 136};
      static constexpr uint8_t kLowPowers[16] = {0, 1, 2, 4, 8, 16, 32, 64, 128};
      static constexpr uint8_t kHighPowers[16] = {0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 4, 8, 16, 32, 64};
      NYBBLE_UNROLL for (int i = 0; i < 2; ++i) {
        const Ints bytes = load_ints(codes + quad * kQuadBytes + i * kVectorBytes);
        const Ints significands = look_up_bytes(repeat_bytes(kSigned), bytes & splat(0x0F0F0F0F));
        const Ints exponents = shift_right(bytes, 4) & splat(0x0F0F0F0F);
        const Ints low = look_up_bytes(repeat_bytes(kLowPowers), exponents);
        const Ints high = look_up_bytes(repeat_bytes(kHighPowers), exponents);
        pairs[i][0] = multiply_q15(interleave_bytes<0>(Ints{}, significands), interleave_bytes<0>(low, high));
        pairs[i][1] = multiply_q15(interleave_bytes<1>(Ints{}, significands), interleave_bytes<1>(low, high));
      }
    }
  };
};

// The next two lie in the panels of integer_panels.h. A block has the largest of its groups' scales, and each group's
// values are multiplied by its fraction of that. They are first stretched to fill 16 bits: by stretch(weight).

struct ByteCodes {
  static constexpr int kQuadBytes = kStepBytes;
  static constexpr float kMostNorm = kFullNorm;
  static float stretch(const PackedWeight&) { return 128; }

  struct Part {
    const uint8_t* codes;
    Ints minus_zeros[kColumns], fractions[kColumns];  // In both halves of each lane.
    NYBBLE_INLINE void decode(const PackedWeight&, int quad, QuadPairs& pairs) const {
      NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
        const Ints bytes = load_quad<8>(codes, quad, c), moved[] = {shift_left(bytes, 7), shift_right(bytes, 1)};
        NYBBLE_UNROLL for (int i = 0; i < 2; ++i) {
          pairs[i][c] = multiply_q15(add_shorts(moved[i] & splat(0x7F807F80), minus_zeros[c]), fractions[c]);
        }
      }
    }
  };
};

// 4-bit codes for any 16 floats, such as NF4's.
struct TableCodes {
  static constexpr int kQuadBytes = kStepBytes / 2;
  static constexpr float kMostNorm = kFullNorm;
  static float stretch(const PackedWeight& weight) {
    float largest = 1e-20f;
    for (const float value : *weight.integers.table) largest = std::max(largest, std::abs(value));
    return INT16_MAX / largest;
  }

  struct Part {
    const uint8_t* codes;
    Ints fractions[kColumns];
    NYBBLE_INLINE void decode(const PackedWeight& weight, int quad, QuadPairs& pairs) const {
      NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
        const Ints nibbles = load_quad<4>(codes, quad, c), evens = splat(0x00FF00FF), odds = splat(~0x00FF00FF);
        const Ints low = look_up_bytes(repeat_bytes(weight.byte_table.data()), nibbles);
        const Ints high = look_up_bytes(repeat_bytes(weight.byte_table.data() + 16), nibbles);
        pairs[0][c] = multiply_q15((low & evens) | (shift_left(high, 8) & odds), fractions[c]);
        pairs[1][c] = multiply_q15((shift_right(low, 8) & evens) | (high & odds), fractions[c]);
      }
    }
  };
};

// One block of a panel.
template <typename Form>
struct Int16Block {
  typename Form::Part parts[kMostParts];
  int count;
  Floats scales[kColumns];
};

// Walks through a float or FP8 panel.
template <typename Form>
class FloatBlocks {
 public:
  NYBBLE_INLINE FloatBlocks(const PackedWeight& weight, const uint8_t* panel)
      : group_size_(weight.group_size), at_(panel) {}

  NYBBLE_INLINE static void fetch_ahead(const uint8_t* from, int begin, int end) {
    NYBBLE_UNROLL for (int at = begin; at < end; at += kCacheLine) __builtin_prefetch(from + at + kPrefetchBytes);
  }

  NYBBLE_INLINE void read(Int16Block<Form>& block) {
    if (inputs_left_ <= 0) {
      inputs_left_ = group_size_;
      fetch_ahead(at_, 0, kScaleBytes);
      const auto* scales = reinterpret_cast<const float*>(std::exchange(at_, at_ + kScaleBytes));
      block.scales[0] = load(scales), block.scales[1] = load(scales + kLanes);
    }
    for (int p = 0; p < block.count; ++p, at_ += kQuads * Form::kQuadBytes) block.parts[p].codes = at_;
    inputs_left_ -= block.count * kShortBlock;
  }

 private:
  const int64_t group_size_;
  const uint8_t* at_;
  int64_t inputs_left_ = 0;  // Of the group.
};

// Walks through a panel of integers.
template <typename Form>
class IntegerBlocks {
 public:
  NYBBLE_INLINE IntegerBlocks(const PackedWeight& weight, const uint8_t* panel)
      : reader_(weight.integers, panel), zero_point_(weight.integers.zero_point), stretch_(Form::stretch(weight)) {}

  NYBBLE_INLINE static void fetch_ahead(const uint8_t* from, int begin, int end) { prefetch(from, begin, end); }

  NYBBLE_INLINE void read(Int16Block<Form>& block) {
    const auto twice = [](Floats values) {
      const Ints rounded = round_to_ints(values);
      return shift_left(rounded, 16) | (rounded & splat(0xFFFF));
    };
    Floats scales[kMostParts][kColumns], largest[kColumns] = {splat(1e-30f), splat(1e-30f)};
    for (int p = 0; p < block.count; ++p) {
      block.parts[p].codes = reader_.next_block(group_);
      NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
        scales[p][c] = group_[0][c].scale;
        largest[c] = larger_magnitude(largest[c], scales[p][c]);
        if constexpr (std::is_same_v<Form, ByteCodes>) {
          block.parts[p].minus_zeros[c] = twice((group_[0][c].zero + splat(zero_point_)) * splat(-stretch_));
        }
      }
    }
    NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
      const Floats inverse = splat(0x1p14f) / largest[c];  // The largest fraction is a half.
      for (int p = 0; p < block.count; ++p) block.parts[p].fractions[c] = twice(scales[p][c] * inverse);
      block.scales[c] = largest[c] * splat(2 / stretch_);
    }
  }

 private:
  PanelReader reader_;
  const float zero_point_, stretch_;
  Scaling group_[1][kColumns] = {};
};

template <typename Form>
using BlockReader = std::conditional_t<std::is_same_v<Form, Shorts> || std::is_same_v<Form, Fp8Codes>,
                                       FloatBlocks<Form>, IntegerBlocks<Form>>;

// Where a group's scales are in a panel. The one after the last is where the panel ends.
inline int64_t group_start(const Int16Shape& shape, int64_t group) {
  const int64_t quads = std::min(group * shape.group_size, round_up(shape.inputs, kShortBlock)) / 4;
  return group * kScaleBytes + quads * (shape.is_fp8 ? Fp8Codes::kQuadBytes : Shorts::kQuadBytes);
}

void dequantize_fp8_codes(const PackedWeight& weight, const uint8_t* panel, int output, float* to);

}  // namespace NYBBLE_ISA
