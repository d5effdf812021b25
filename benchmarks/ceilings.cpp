// What one core can do at best: loops with nothing in them but loads, or multiplications of registers.

#include "../csrc/simd/vector.h"

using namespace NYBBLE_ISA;

namespace {

constexpr int kSums = kRegisters - 4;  // Enough to hide the latency.

// Returns the operations done, counting a multiplication and an addition apart.
template <typename Vector, typename Step>
double repeat(int64_t rounds, int values, const Step& step) {
  Vector sums[kSums] = {}, a = {}, b = {};
  for (int64_t i = 0; i < rounds; ++i) {
    NYBBLE_UNROLL for (Vector& sum : sums) {
      asm volatile("" : "+v"(a), "+v"(b));  // The compiler must not know that the products are all the same.
      step(a, b, sum);
      asm volatile("" : "+v"(sum));
    }
  }
  return 2.0 * rounds * kSums * values;
}

}  // namespace

extern "C" double multiply_float32(int64_t rounds) {
  return repeat<Floats>(rounds, kLanes, [](Floats a, Floats b, Floats& sum) { sum = multiply_add(a, b, sum); });
}

extern "C" double multiply_int16(int64_t rounds) {
  return repeat<Ints>(rounds, 2 * kLanes, [](Ints a, Ints b, Ints& sum) { sum = multiply_add(a, b, sum); });
}

extern "C" double multiply_int8(int64_t rounds) {
  return repeat<Ints>(rounds, 4 * kLanes, [](Ints a, Ints b, Ints& sum) {
#ifdef NYBBLE_VNNI
    add_byte_products(sum, a, b);
#else
    asm("vpaddw %1, %0, %0" : "+v"(sum) : "v"(multiply_byte_pairs(a, b)));
#endif
  });
}

// Several streams at once keep more requests in flight than one does.
extern "C" double read_memory(const uint8_t* data, int64_t bytes, int streams) {
  const int64_t length = bytes / streams;
  for (int64_t at = 0; at + kCacheLine <= length; at += kCacheLine) {
    for (int stream = 0; stream < streams; ++stream) {
      __builtin_prefetch(data + stream * length + at + 2048);
      asm volatile("" ::"v"(load_ints(data + stream * length + at)));
    }
  }
  return bytes;
}
