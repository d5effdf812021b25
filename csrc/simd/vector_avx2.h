// Vector primitives for AVX2, with or without AVX-VNNI. Include vector.h, which describes them.
#pragma once

#include "vector_x86.h"

namespace NYBBLE_ISA {

using Floats = __m256;
using Ints = __m256i;
struct Pair {
  Floats left, right;
};
constexpr int kLanes = 8;
constexpr int kRegisters = 16;

NYBBLE_INLINE Floats splat(float value) { return _mm256_set1_ps(value); }
NYBBLE_INLINE Ints splat(int32_t value) { return _mm256_set1_epi32(value); }
NYBBLE_INLINE Ints load_ints(const void* from) { return _mm256_loadu_si256((const __m256i*)from); }
NYBBLE_INLINE Floats load(const float* from) { return _mm256_loadu_ps(from); }
NYBBLE_INLINE Floats load(const Float16* from) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from)); }
NYBBLE_INLINE Floats load(const BFloat16* from) {
  return (Floats)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from)), 16);
}
NYBBLE_INLINE Ints load(const int16_t* from) { return load_ints(from); }
NYBBLE_INLINE Ints load(const int8_t* from) { return _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)from)); }
NYBBLE_INLINE Pair load_fp8(const uint8_t* from) {
  const Ints shorts = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)from));
  const Ints halves = _mm256_slli_epi16(shorts, 7) & splat(~0x40004000);
  return {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)), _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
}
NYBBLE_INLINE void store(float* to, Floats values) { _mm256_storeu_ps(to, values); }
NYBBLE_INLINE void store_as_shorts(int16_t* to, Ints values) {
  _mm_storeu_si128((__m128i*)to, _mm_packs_epi32(_mm256_castsi256_si128(values), _mm256_extracti128_si256(values, 1)));
}
NYBBLE_INLINE void store_as_bytes(int8_t* to, Ints values) {
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(values), _mm256_extracti128_si256(values, 1));
  _mm_storel_epi64((__m128i*)to, _mm_packs_epi16(shorts, shorts));
}

NYBBLE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
NYBBLE_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
NYBBLE_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
NYBBLE_INLINE bool all_at_most(Floats a, Floats b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_NLE_UQ)) == 0; }
NYBBLE_INLINE Floats where_at_most(Floats a, Floats b, Floats values) {
  return _mm256_and_ps(_mm256_cmp_ps(a, b, _CMP_LE_OQ), values);
}
NYBBLE_INLINE Floats to_floats(Ints values) { return _mm256_cvtepi32_ps(values); }
NYBBLE_INLINE Ints round_to_ints(Floats values) { return _mm256_cvtps_epi32(values); }

NYBBLE_INLINE Ints add(Ints a, Ints b) { return _mm256_add_epi32(a, b); }
NYBBLE_INLINE Ints subtract(Ints a, Ints b) { return _mm256_sub_epi32(a, b); }
NYBBLE_INLINE Ints add_bytes(Ints a, Ints b) { return _mm256_add_epi8(a, b); }
NYBBLE_INLINE Ints add_shorts(Ints a, Ints b) { return _mm256_add_epi16(a, b); }
NYBBLE_INLINE Ints max(Ints a, Ints b) { return _mm256_max_epi32(a, b); }
NYBBLE_INLINE Ints shift_left(Ints values, int bits) { return _mm256_slli_epi32(values, bits); }
NYBBLE_INLINE Ints shift_right(Ints values, int bits) { return _mm256_srli_epi32(values, bits); }
NYBBLE_INLINE Ints multiply_byte_pairs(Ints unsigned_bytes, Ints signed_bytes) {
  return _mm256_maddubs_epi16(unsigned_bytes, signed_bytes);
}
NYBBLE_INLINE Ints multiply_short_pairs(Ints a, Ints b) { return _mm256_madd_epi16(a, b); }
NYBBLE_INLINE Ints multiply_q15(Ints a, Ints b) { return _mm256_mulhrs_epi16(a, b); }
NYBBLE_INLINE Ints multiply_add(Ints a, Ints b, Ints c) {  // In assembly, or GCC would put the sum in a new register.
#ifdef NYBBLE_VNNI
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
#else
  asm("vpaddd %1, %0, %0" : "+v"(c) : "v"(multiply_short_pairs(a, b)));
#endif
  return c;
}

#ifdef NYBBLE_VNNI
// In assembly, because GCC otherwise reorders the additions, and then runs out of registers.
NYBBLE_INLINE void add_byte_products(Ints& sums, Ints unsigned_bytes, Ints signed_bytes) {
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(unsigned_bytes), "x"(signed_bytes));
}
#endif

NYBBLE_INLINE Ints widen_bytes(const int8_t* from) {
  return _mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from));
}
NYBBLE_INLINE Ints repeat_bytes(const uint8_t* from) {
  return _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)from));
}
NYBBLE_INLINE Ints look_up_bytes(Ints table, Ints indices) { return _mm256_shuffle_epi8(table, indices); }
template <int kHalf>
NYBBLE_INLINE Ints interleave_bytes(Ints a, Ints b) {
  return kHalf == 0 ? _mm256_unpacklo_epi8(a, b) : _mm256_unpackhi_epi8(a, b);
}
NYBBLE_INLINE Floats look_up(const float* table, Ints indices) {
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load(table), indices),
                          _mm256_permutevar8x32_ps(load(table + 8), indices), (Floats)shift_left(indices, 28));
}

template <typename Combine>
NYBBLE_INLINE Four fold_to_four(Floats values, const Combine& combine) {
  return _mm256_castps256_ps128(combine(values, _mm256_permute2f128_ps(values, values, 1)));
}

template <int kPattern>
NYBBLE_INLINE Floats shuffle_fours(Floats a, Floats b) {
  return _mm256_shuffle_ps(a, b, kPattern);
}

}  // namespace NYBBLE_ISA
