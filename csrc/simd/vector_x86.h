// What AVX2 and AVX-512 have in common. Include vector.h, which describes it.
#pragma once

// GCC 12 warns about the deliberately undefined vectors in its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

namespace NYBBLE_ISA {

using Four = __m128;

#ifdef NYBBLE_VNNI
constexpr bool kHasVnni = true;
#else
constexpr bool kHasVnni = false;
#endif

NYBBLE_INLINE bool is_amd() { return __builtin_cpu_is("amd"); }
template <typename Vector>
NYBBLE_INLINE void keep_order(Vector& result) {
  asm volatile("" : "+v"(result));
}
NYBBLE_INLINE void relax() { _mm_pause(); }
NYBBLE_INLINE int32_t to_int(float value) { return _mm_cvttss_si32(_mm_set_ss(value)); }
NYBBLE_INLINE Float16 to_float16(float value) { return {_cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT)}; }

}  // namespace NYBBLE_ISA
