// Vector primitives for NEON with the dot-product extension. Include vector.h, which describes them.
//
// A vector is two of the 32 registers. That gives the kernels AVX2's tiles and its order in every sum, and lets one
// broadcast serve four registers of weights.
#pragma once

#include <arm_neon.h>

namespace NYBBLE_ISA {

using Four = float32x4_t;

template <typename Half>
struct Halves {
  Half low, high;
  // Keeps the bits, as a cast between x86's vectors does.
  template <typename Other>
  NYBBLE_INLINE explicit operator Halves<Other>() const {
    return {(Other)low, (Other)high};
  }
};
using Floats = Halves<float32x4_t>;
using Ints = Halves<int32x4_t>;
struct Pair {
  Floats left, right;
};
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
constexpr bool kHasVnni = false;

NYBBLE_INLINE bool is_amd() { return false; }
NYBBLE_INLINE void keep_order(Ints&) {}

NYBBLE_INLINE Floats operator+(Floats a, Floats b) { return {a.low + b.low, a.high + b.high}; }
NYBBLE_INLINE Floats operator-(Floats a, Floats b) { return {a.low - b.low, a.high - b.high}; }
NYBBLE_INLINE Floats operator*(Floats a, Floats b) { return {a.low * b.low, a.high * b.high}; }
NYBBLE_INLINE Floats operator/(Floats a, Floats b) { return {a.low / b.low, a.high / b.high}; }
NYBBLE_INLINE Floats operator-(Floats a) { return {-a.low, -a.high}; }
NYBBLE_INLINE Floats& operator+=(Floats& a, Floats b) { return a = a + b; }
NYBBLE_INLINE Floats& operator*=(Floats& a, Floats b) { return a = a * b; }
NYBBLE_INLINE Ints operator&(Ints a, Ints b) { return {a.low & b.low, a.high & b.high}; }
NYBBLE_INLINE Ints operator|(Ints a, Ints b) { return {a.low | b.low, a.high | b.high}; }
NYBBLE_INLINE Ints operator^(Ints a, Ints b) { return {a.low ^ b.low, a.high ^ b.high}; }

// `yield` does nothing on most cores, and this does pause.
NYBBLE_INLINE void relax() { asm volatile("isb"); }
NYBBLE_INLINE int32_t to_int(float value) { return vgetq_lane_s32(vcvtq_s32_f32(vdupq_n_f32(value)), 0); }
NYBBLE_INLINE Float16 to_float16(float value) {
  return {vget_lane_u16((uint16x4_t)vcvt_f16_f32(vdupq_n_f32(value)), 0)};
}
NYBBLE_INLINE Floats from_float16(float16x8_t values) {
  return {vcvt_f32_f16(vget_low_f16(values)), vcvt_high_f32_f16(values)};
}

NYBBLE_INLINE Floats splat(float value) { return {vdupq_n_f32(value), vdupq_n_f32(value)}; }
NYBBLE_INLINE Ints splat(int32_t value) { return {vdupq_n_s32(value), vdupq_n_s32(value)}; }
// Loads and stores go by way of bytes, which may alias anything.
NYBBLE_INLINE int8x16_t load_half(const void* from) { return vld1q_s8((const int8_t*)from); }
NYBBLE_INLINE Ints load_ints(const void* from) {
  return {(int32x4_t)load_half(from), (int32x4_t)load_half((const int8_t*)from + 16)};
}
NYBBLE_INLINE Floats load(const float* from) { return (Floats)load_ints(from); }
NYBBLE_INLINE Floats load(const Float16* from) { return from_float16((float16x8_t)load_half(from)); }
NYBBLE_INLINE Floats load(const BFloat16* from) {
  const auto shorts = (uint16x8_t)load_half(from);
  return {(Four)vshll_n_u16(vget_low_u16(shorts), 16), (Four)vshll_high_n_u16(shorts, 16)};
}
NYBBLE_INLINE Ints load(const int16_t* from) { return load_ints(from); }
NYBBLE_INLINE Ints load(const int8_t* from) {
  const int8x16_t bytes = load_half(from);
  return {(int32x4_t)vmovl_s8(vget_low_s8(bytes)), (int32x4_t)vmovl_high_s8(bytes)};
}
NYBBLE_INLINE Pair load_fp8(const uint8_t* from) {
  const int8x16_t bytes = load_half(from);
  const int16x8_t kept = vdupq_n_s16(~0x4000);
  return {from_float16((float16x8_t)(vshll_n_s8(vget_low_s8(bytes), 7) & kept)),
          from_float16((float16x8_t)(vshll_high_n_s8(bytes, 7) & kept))};
}
NYBBLE_INLINE void store(float* to, Floats values) {
  vst1q_s8((int8_t*)to, (int8x16_t)values.low);
  vst1q_s8((int8_t*)(to + 4), (int8x16_t)values.high);
}
NYBBLE_INLINE int16x8_t to_shorts(Ints values) { return vqmovn_high_s32(vqmovn_s32(values.low), values.high); }
NYBBLE_INLINE void store_as_shorts(int16_t* to, Ints values) { vst1q_s8((int8_t*)to, (int8x16_t)to_shorts(values)); }
NYBBLE_INLINE void store_as_bytes(int8_t* to, Ints values) { vst1_s8(to, vqmovn_s16(to_shorts(values))); }

NYBBLE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return {vfmaq_f32(c.low, a.low, b.low), vfmaq_f32(c.high, a.high, b.high)};
}
// NEON's own maximum and minimum treat NaN otherwise.
NYBBLE_INLINE Floats max(Floats a, Floats b) {
  return {vbslq_f32(vcgtq_f32(a.low, b.low), a.low, b.low), vbslq_f32(vcgtq_f32(a.high, b.high), a.high, b.high)};
}
NYBBLE_INLINE Floats min(Floats a, Floats b) {
  return {vbslq_f32(vcltq_f32(a.low, b.low), a.low, b.low), vbslq_f32(vcltq_f32(a.high, b.high), a.high, b.high)};
}
NYBBLE_INLINE bool all_at_most(Floats a, Floats b) {
  return vminvq_u32(vcleq_f32(a.low, b.low) & vcleq_f32(a.high, b.high)) != 0;
}
NYBBLE_INLINE Floats where_at_most(Floats a, Floats b, Floats values) {
  return (Floats)(Ints{(int32x4_t)vcleq_f32(a.low, b.low), (int32x4_t)vcleq_f32(a.high, b.high)} & (Ints)values);
}
NYBBLE_INLINE Floats to_floats(Ints values) { return {vcvtq_f32_s32(values.low), vcvtq_f32_s32(values.high)}; }
NYBBLE_INLINE Ints round_to_ints(Floats values) { return {vcvtnq_s32_f32(values.low), vcvtnq_s32_f32(values.high)}; }

// Unsigned, since these may wrap.
NYBBLE_INLINE Ints add(Ints a, Ints b) {
  return {(int32x4_t)((uint32x4_t)a.low + (uint32x4_t)b.low), (int32x4_t)((uint32x4_t)a.high + (uint32x4_t)b.high)};
}
NYBBLE_INLINE Ints subtract(Ints a, Ints b) {
  return {(int32x4_t)((uint32x4_t)a.low - (uint32x4_t)b.low), (int32x4_t)((uint32x4_t)a.high - (uint32x4_t)b.high)};
}
NYBBLE_INLINE Ints add_shorts(Ints a, Ints b) {
  return {(int32x4_t)((uint16x8_t)a.low + (uint16x8_t)b.low), (int32x4_t)((uint16x8_t)a.high + (uint16x8_t)b.high)};
}
NYBBLE_INLINE Ints max(Ints a, Ints b) { return {vmaxq_s32(a.low, b.low), vmaxq_s32(a.high, b.high)}; }
NYBBLE_INLINE Ints shift_left(Ints values, int bits) {
  return {(int32x4_t)((uint32x4_t)values.low << bits), (int32x4_t)((uint32x4_t)values.high << bits)};
}
NYBBLE_INLINE Ints shift_right(Ints values, int bits) {
  return {(int32x4_t)((uint32x4_t)values.low >> bits), (int32x4_t)((uint32x4_t)values.high >> bits)};
}
NYBBLE_INLINE Ints multiply_short_pairs(Ints a, Ints b) {
  const auto multiply = [](int16x8_t x, int16x8_t y) {
    return vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
  };
  return {multiply((int16x8_t)a.low, (int16x8_t)b.low), multiply((int16x8_t)a.high, (int16x8_t)b.high)};
}
NYBBLE_INLINE Ints multiply_q15(Ints a, Ints b) {
  return {(int32x4_t)vqrdmulhq_s16((int16x8_t)a.low, (int16x8_t)b.low),
          (int32x4_t)vqrdmulhq_s16((int16x8_t)a.high, (int16x8_t)b.high)};
}
NYBBLE_INLINE Ints multiply_add(Ints a, Ints b, Ints c) { return add(multiply_short_pairs(a, b), c); }
// Adds to each lane the products of its four signed bytes.
NYBBLE_INLINE Ints add_byte_products(Ints sums, Ints a, Ints b) {
  return {vdotq_s32(sums.low, (int8x16_t)a.low, (int8x16_t)b.low),
          vdotq_s32(sums.high, (int8x16_t)a.high, (int8x16_t)b.high)};
}

NYBBLE_INLINE Ints widen_bytes(const int8_t* from) {
  const int16x8_t shorts = vmovl_s8(vld1_s8(from));
  return {vmovl_s16(vget_low_s16(shorts)), vmovl_high_s16(shorts)};
}
NYBBLE_INLINE Ints repeat_bytes(const uint8_t* from) {
  return {(int32x4_t)load_half(from), (int32x4_t)load_half(from)};
}
NYBBLE_INLINE Ints look_up_bytes(Ints table, Ints indices) {
  return {(int32x4_t)vqtbl1q_u8((uint8x16_t)table.low, (uint8x16_t)indices.low),
          (int32x4_t)vqtbl1q_u8((uint8x16_t)table.low, (uint8x16_t)indices.high)};
}
template <int kHalf>
NYBBLE_INLINE Ints interleave_bytes(Ints a, Ints b) {
  return {(int32x4_t)vzipq_s8((int8x16_t)a.low, (int8x16_t)b.low).val[kHalf],
          (int32x4_t)vzipq_s8((int8x16_t)a.high, (int8x16_t)b.high).val[kHalf]};
}
NYBBLE_INLINE Floats look_up(const float* table, Ints indices) {
  const int8x16x4_t bytes = {load_half(table), load_half(table + 4), load_half(table + 8), load_half(table + 12)};
  const auto half = [&](int32x4_t at) {
    return (Four)vqtbl4q_s8(bytes, (uint8x16_t)((at & 15) * 0x04040404 + 0x03020100));
  };
  return {half(indices.low), half(indices.high)};
}

template <typename Combine>
NYBBLE_INLINE Four fold_to_four(Floats values, const Combine& combine) {
  return combine(values, Floats{values.high, values.low}).low;
}

template <int kPattern>
NYBBLE_INLINE Floats shuffle_fours(Floats a, Floats b) {
  const auto shuffle = [](Four x, Four y) {
    return Four{x[kPattern & 3], x[kPattern >> 2 & 3], y[kPattern >> 4 & 3], y[kPattern >> 6]};
  };
  return {shuffle(a.low, b.low), shuffle(a.high, b.high)};
}

}  // namespace NYBBLE_ISA
