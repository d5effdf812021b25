// How integer weights lie in the panels that panels.h describes, and how their codes and scales are decoded.
//
// A panel is read front to back. Before the codes of each 32 inputs, it has the headers of all that begins among them:
//
//   a super-block's header:  kPanel factors for the scales, and then for any offsets
//   a group's header:        kPanel scales, and then any offsets
//   32 inputs' codes:        one or two bit planes, each of 8, 4, 2 or 1 bits a code
//
// A plane is steps of 2 vectors. A *quad* is four neighbouring inputs, whose codes lie in the four bytes of their
// output's lane. The first quad has the lowest bits of the first step's bytes, and the next lies above it if it fits.
#pragma once

#include "matmul/panels.h"

namespace NYBBLE_ISA {

constexpr int kQuads = kShortBlock / 4;
constexpr int kStepBytes = kColumns * kVectorBytes;
constexpr int32_t kTopBits = ~0x7F7F7F7F;  // Of a lane's four bytes.

constexpr int low_plane_bits(int bits) { return bits == 3 ? 2 : bits == 5 || bits == 6 ? 4 : bits; }
constexpr int block_bytes(int bits) { return bits * kStepBytes; }

// Where a group's headers begin in a panel.
inline int64_t group_start(const IntegerShape& shape, int64_t group) {
  const int64_t headers = group * size_of(shape.scale_type) +
                          (shape.super_groups ? divide_up(group, shape.super_groups) * size_of(shape.super_type) : 0);
  return group * shape.group_size / kShortBlock * block_bytes(shape.bits) + headers * kPanel * (1 + shape.has_offsets);
}

// Calls visit(constant<bits>).
template <typename Visit>
NYBBLE_INLINE auto with_bits(int bits, const Visit& visit) {
  if (bits == 4) return visit(constant<4>);
  if (bits == 8) return visit(constant<8>);
  if (bits == 6) return visit(constant<6>);
  if (bits == 5) return visit(constant<5>);
  if (bits == 3) return visit(constant<3>);
  return visit(constant<2>);
}

// Asks for the bytes that lie ahead of [begin, end) of `from`, a level of cache at a time. Requests are spread over the
// arithmetic: in bursts, they cost a quarter of the bandwidth.
NYBBLE_INLINE void prefetch(const uint8_t* from, int begin, int end) {
  constexpr int kFar = 6144, kNear = 512;
  NYBBLE_UNROLL for (int at = round_up(begin, kCacheLine); at < end; at += kCacheLine) {
    prefetch_far(from + kFar + at);
    __builtin_prefetch(from + kNear + at);
  }
}

template <int kBits>
NYBBLE_INLINE void prefetch_quad(const uint8_t* codes, int quad) {
  prefetch(codes, quad * block_bytes(kBits) / kQuads, (quad + 1) * block_bytes(kBits) / kQuads);
}

// A quad's bits from one plane, moved to `place` in each byte.
template <int kBits>
NYBBLE_INLINE Ints load_plane(const uint8_t* plane, int quad, int column, int place = 0) {
  const Ints bytes = load_ints(plane + quad * kBits / 8 * kStepBytes + column * kVectorBytes);
  if constexpr (kBits == 8) return bytes;
  const int rise = place - quad * kBits % 8;
  const Ints moved = rise == 0 ? bytes : rise > 0 ? shift_left(bytes, rise) : shift_right(bytes, -rise);
  return moved & splat(static_cast<int32_t>(0x01010101u * ((1 << kBits) - 1) << place));
}

// A quad's codes, one in each byte.
template <int kBits>
NYBBLE_INLINE Ints load_quad(const uint8_t* codes, int quad, int column) {
  constexpr int kLow = low_plane_bits(kBits);
  const Ints low = load_plane<kLow>(codes, quad, column);
  if constexpr (kLow == kBits) {
    return low;
  } else {
    return low | load_plane<kBits - kLow>(codes + block_bytes(kLow), quad, column, kLow);
  }
}

// One group of a vector of outputs. weight = (value - zero) * scale + offset, where `zero` is only the group's own.
struct Scaling {
  Floats scale, zero, offset;
};

// Of ScaleType::kWithZero.
NYBBLE_INLINE Scaling scale_with_zero(const uint8_t* header, int column) {
  const Ints words = load_ints(header + column * kVectorBytes);
  return {(Floats)(words & splat(~0xFF)), to_floats(words & splat(0xFF)), Floats{}};
}

// Walks through a panel.
class PanelReader {
 public:
  NYBBLE_INLINE PanelReader(const IntegerShape& shape, const uint8_t* panel) : shape_(shape), at_(panel) {}

  // Moves to the next 32 inputs, which are of kGroups groups. Updates `groups` if they are new, and returns the codes.
  template <int kGroups>
  NYBBLE_INLINE const uint8_t* next_block(Scaling (&groups)[kGroups][kColumns]) {
    if (kGroups > 1 || (inputs_left_ -= kShortBlock) <= 0) {
      inputs_left_ = shape_.group_size;
      NYBBLE_UNROLL for (int g = 0; g < kGroups; ++g) read_group(groups[g]);
    }
    return std::exchange(at_, at_ + block_bytes(shape_.bits));
  }

 private:
  NYBBLE_INLINE void read_group(Scaling (&group)[kColumns]) {
    if (shape_.super_groups != 0 && --groups_left_ <= 0) {
      groups_left_ = shape_.super_groups;
      shape_.super_type == ScaleType::kFloat16 ? read_header<Float16>(supers_) : read_header<float>(supers_);
    }
    const ScaleType type = shape_.scale_type;
    const uint8_t* const header = at_;
    if (type == ScaleType::kInt8) {
      read_header<int8_t>(group);
    } else if (type == ScaleType::kFloat16) {
      read_header<Float16>(group);
    } else if (type == ScaleType::kBFloat16) {
      read_header<BFloat16>(group);
    } else {
      read_header<float>(group);
    }
    NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
      if (type == ScaleType::kWithZero) {
        const Scaling both = scale_with_zero(header, c);
        group[c].scale = both.scale, group[c].zero = both.zero;
      }
      if (shape_.super_groups != 0) group[c].scale *= supers_[c].scale, group[c].offset *= supers_[c].offset;
    }
  }

  template <typename T>
  NYBBLE_INLINE void read_header(Scaling (&to)[kColumns]) {
    const Pair scales = read_factors<T>(), offsets = shape_.has_offsets ? read_factors<T>() : Pair{};
    to[0] = {scales.left, Floats{}, offsets.left}, to[1] = {scales.right, Floats{}, offsets.right};
  }

  template <typename T>
  NYBBLE_INLINE Pair read_factors() {
    prefetch(at_, 0, kPanel * sizeof(T));
    const auto* from = reinterpret_cast<const T*>(std::exchange(at_, at_ + kPanel * sizeof(T)));
    if constexpr (std::is_same_v<T, int8_t>) {
      return {to_floats(widen_bytes(from)), to_floats(widen_bytes(from + kLanes))};
    } else {
      return {load(from), load(from + kLanes)};
    }
  }

  const IntegerShape& shape_;
  const uint8_t* at_;
  int64_t inputs_left_ = 0, groups_left_ = 0;  // Of the group, and of the super-block.
  Scaling supers_[kColumns] = {};
};

// Each of these sets a weight's format and kernel. The first two are for activations that are rounded to int8.
void use_long_blocks(PackedWeight& weight);
void use_short_blocks(PackedWeight& weight);
void use_int16(PackedWeight& weight);
void use_floats(PackedWeight& weight);

void dequantize_integers(const PackedWeight& weight, const uint8_t* panel, int output, float* to);
// Writes all of a panel's weights, as [inputs, kPanel].
void dequantize_panel(const PackedWeight& weight, const uint8_t* panel, float* to);

}  // namespace NYBBLE_ISA
