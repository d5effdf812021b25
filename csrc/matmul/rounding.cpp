// Round-to-nearest (RTN) quantization of weights.

#include "kernels.h"
#include "runtime/scratch.h"
#include "simd/vector.h"

namespace NYBBLE_ISA {
namespace {

struct Grid {
  float scale, zero;
};

// The range includes zero, so that the zero point is one of the codes. A value that is not finite makes the scale NaN.
template <typename T>
NYBBLE_INLINE Grid grid_of(const T* values, int64_t count, float top) {
  Floats below = {}, above = {}, spoiled = {};
  for (int64_t k = 0; k < count; k += kLanes) {
    const Floats x = load(values + k);
    below = max(-x, below), above = max(x, above), spoiled += x - x;
  }
  const float depth = max_of(below), scale = std::max((max_of(above) + depth) / top, 1e-30f);
  if (!all_at_most(spoiled, Floats{})) return {NAN, 0};
  return {scale, std::nearbyint(depth / scale)};
}

// Rounds one output. Its scales and zero points lie `shape.outputs` apart.
template <typename T>
void round_row(IntegerShape shape, const T* values, uint8_t* __restrict codes, float* scales, uint8_t* zeros) {
  thread_local Scratch<Grid> grid_scratch;
  thread_local Scratch<int8_t> code_scratch;
  const int64_t size = shape.group_size, inputs = shape.groups * size;
  const float top = (1 << shape.bits) - 1;
  // All grids come first, so that one group's divisions overlap with the next one's loads.
  Grid* grids = grid_scratch.reserve(shape.groups);
  for (int64_t group = 0; group < shape.groups; ++group) grids[group] = grid_of(values + group * size, size, top);
  int8_t* __restrict centred = code_scratch.reserve(inputs);  // Less 128, since bytes are stored with a sign.
  for (int64_t group = 0; group < shape.groups; ++group) {
    const auto [scale, zero] = grids[group];
    scales[group * shape.outputs] = scale, zeros[group * shape.outputs] = static_cast<uint8_t>(zero);
    for (int64_t k = group * size; k < (group + 1) * size; k += kLanes) {
      const Floats code = to_floats(round_to_ints(load(values + k) / splat(scale))) + splat(zero);
      store_as_bytes(centred + k, round_to_ints(min(max(code, Floats{}), splat(top)) - splat(128.0f)));
    }
  }
  if (shape.bits == 8) {
    for (int64_t k = 0; k < inputs; ++k) codes[k] = centred[k] + 128;
  } else {
    for (int64_t k = 0; k < inputs / 2; ++k) codes[k] = (centred[2 * k] & 0xF) | (centred[2 * k + 1] & 0xF) << 4;
  }
}

}  // namespace

void round_to_integers(Pool& pool, IntegerShape shape, Table weight, uint32_t* words, float* scales, uint8_t* zeros) {
  with_type(weight.element, [&](auto type) {
    const auto* values = static_cast<const decltype(type)*>(weight.data);
    pool.for_each(shape.outputs, kSerialValues / weight.width, [=](int64_t n) {
      auto* codes = reinterpret_cast<uint8_t*>(words + n * shape.words_an_output());
      round_row(shape, values + n * weight.width, codes, scales + n, zeros + n);
    });
  });
}

}  // namespace NYBBLE_ISA
