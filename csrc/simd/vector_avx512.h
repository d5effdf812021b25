// Vector primitives for AVX-512, with or without VNNI. Include vector.h, which describes them.
#pragma once

#include "vector_x86.h"

namespace NYBBLE_ISA {

using Floats = __m512;
using Ints = __m512i;
struct Pair {
  Floats left, right;
};
constexpr int kLanes = 16;
constexpr int kRegisters = 32;

NYBBLE_INLINE Floats splat(float value) { return _mm512_set1_ps(value); }
NYBBLE_INLINE Ints splat(int32_t value) { return _mm512_set1_epi32(value); }
NYBBLE_INLINE Ints load_ints(const void* from) { return _mm512_loadu_si512(from); }
NYBBLE_INLINE Floats load(const float* from) { return _mm512_loadu_ps(from); }
NYBBLE_INLINE Floats load(const Float16* from) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)from)); }
NYBBLE_INLINE Floats load(const BFloat16* from) {
  return (Floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)from)), 16);
}
NYBBLE_INLINE Ints load(const int16_t* from) { return load_ints(from); }
NYBBLE_INLINE Ints load(const int8_t* from) { return _mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i*)from)); }
NYBBLE_INLINE Pair load_fp8(const uint8_t* from) {
  const Ints shorts = _mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i*)from));
  const Ints halves = _mm512_slli_epi16(shorts, 7) & splat(~0x40004000);
  return {_mm512_cvtph_ps(_mm512_castsi512_si256(halves)), _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1))};
}
NYBBLE_INLINE void store(float* to, Floats values) { _mm512_storeu_ps(to, values); }
NYBBLE_INLINE void store_as_shorts(int16_t* to, Ints values) {
  _mm256_storeu_si256((__m256i*)to, _mm512_cvtsepi32_epi16(values));
}
NYBBLE_INLINE void store_as_bytes(int8_t* to, Ints values) {
  _mm_storeu_si128((__m128i*)to, _mm512_cvtsepi32_epi8(values));
}

NYBBLE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
NYBBLE_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
NYBBLE_INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
NYBBLE_INLINE bool all_at_most(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_NLE_UQ) == 0; }
NYBBLE_INLINE Floats where_at_most(Floats a, Floats b, Floats values) {
  return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(a, b, _CMP_LE_OQ), values);
}
NYBBLE_INLINE Floats to_floats(Ints values) { return _mm512_cvtepi32_ps(values); }
NYBBLE_INLINE Ints round_to_ints(Floats values) { return _mm512_cvtps_epi32(values); }

NYBBLE_INLINE Ints add(Ints a, Ints b) { return _mm512_add_epi32(a, b); }
NYBBLE_INLINE Ints subtract(Ints a, Ints b) { return _mm512_sub_epi32(a, b); }
NYBBLE_INLINE Ints add_bytes(Ints a, Ints b) { return _mm512_add_epi8(a, b); }
NYBBLE_INLINE Ints add_shorts(Ints a, Ints b) { return _mm512_add_epi16(a, b); }
NYBBLE_INLINE Ints max(Ints a, Ints b) { return _mm512_max_epi32(a, b); }
NYBBLE_INLINE Ints shift_left(Ints values, int bits) { return _mm512_slli_epi32(values, bits); }
NYBBLE_INLINE Ints shift_right(Ints values, int bits) { return _mm512_srli_epi32(values, bits); }
NYBBLE_INLINE Ints multiply_byte_pairs(Ints unsigned_bytes, Ints signed_bytes) {
  return _mm512_maddubs_epi16(unsigned_bytes, signed_bytes);
}
NYBBLE_INLINE Ints multiply_short_pairs(Ints a, Ints b) { return _mm512_madd_epi16(a, b); }
NYBBLE_INLINE Ints multiply_q15(Ints a, Ints b) { return _mm512_mulhrs_epi16(a, b); }
NYBBLE_INLINE Ints multiply_add(Ints a, Ints b, Ints c) {  // In assembly, or GCC would put the sum in a new register.
#ifdef __AVX512VNNI__
  asm("vpdpwssd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
#else
  asm("vpaddd %1, %0, %0" : "+v"(c) : "v"(multiply_short_pairs(a, b)));
#endif
  return c;
}

#ifdef __AVX512VNNI__
// In assembly, because GCC otherwise reorders the additions, and then runs out of registers.
NYBBLE_INLINE void add_byte_products(Ints& sums, Ints unsigned_bytes, Ints signed_bytes) {
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
}
#endif

NYBBLE_INLINE Ints widen_bytes(const int8_t* from) {
  return _mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)from));
}
NYBBLE_INLINE Ints repeat_bytes(const uint8_t* from) {
  return _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)from));
}
NYBBLE_INLINE Ints look_up_bytes(Ints table, Ints indices) { return _mm512_shuffle_epi8(table, indices); }
template <int kHalf>
NYBBLE_INLINE Ints interleave_bytes(Ints a, Ints b) {
  return kHalf == 0 ? _mm512_unpacklo_epi8(a, b) : _mm512_unpackhi_epi8(a, b);
}
NYBBLE_INLINE Floats look_up(const float* table, Ints indices) { return _mm512_permutexvar_ps(indices, load(table)); }

template <typename Combine>
NYBBLE_INLINE Four fold_to_four(Floats values, const Combine& combine) {
  values = combine(values, _mm512_shuffle_f32x4(values, values, 0b01001110));
  return _mm512_castps512_ps128(combine(values, _mm512_shuffle_f32x4(values, values, 0b10110001)));
}

template <int kPattern>
NYBBLE_INLINE Floats shuffle_fours(Floats a, Floats b) {
  return _mm512_shuffle_ps(a, b, kPattern);
}

}  // namespace NYBBLE_ISA
