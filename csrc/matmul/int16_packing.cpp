// Weight packing into the panels that int16_panels.h describes.

#include "matmul/int16_panels.h"

namespace NYBBLE_ISA {
namespace {

// Calls pack(output, group, its first input, its inputs, where its quads begin), which returns the scale.
template <typename Pack>
void for_each_group(Pool& pool, const Int16Shape& shape, uint8_t* packed, const Pack& pack) {
  const int64_t groups = shape.groups(), panel_bytes = group_start(shape, groups);
  pool.for_each(divide_up(shape.outputs, kPanel) * groups, 16, [&](int64_t item) {
    const int64_t panel = item / groups, group = item % groups, start = group * shape.group_size;
    const int64_t count = std::min(shape.group_size, shape.inputs - start);
    uint8_t* const to = packed + panel * panel_bytes + group_start(shape, group);
    std::memset(to, 0, group_start(shape, group + 1) - group_start(shape, group));
    for (int64_t n = 0, output = panel * kPanel; n < kPanel && output < shape.outputs; ++n, ++output) {
      const float scale = pack(output, group, start, count, to + kScaleBytes);
      std::memcpy(to + n * sizeof scale, &scale, sizeof scale);
    }
  });
}

// With a power of two as the scale, all but the smallest bfloat16 weights stay exact. NaN stays NaN.
float power_of_two_from(float value) {
  const uint32_t bits = (read<uint32_t>(&value) + 0x7FFFFF) & 0x7F800000;
  return std::isfinite(value) ? read<float>(&bits) : NAN;
}

// An E4M3 code without its sign. Here 0x7F is 480.
float magnitude_of(int code) { return code < 8 ? code / 512.0f : std::ldexp(8 + code % 8, code / 8 - 10); }

// For each number of doublings, what each code becomes: doubled so often, and then rotated.
using Recodings = std::array<std::array<uint8_t, 256>, 18>;

Recodings recodings() {
  Recodings all;
  for (int code = 0; code < 256; ++code) {
    int magnitude = code & 0x7F;
    for (auto& each : all) {
      each[code] = magnitude << 1 | code >> 7;
      magnitude += std::min(magnitude, 8);
    }
  }
  return all;
}

}  // namespace

void pack_int16(Pool& pool, const Int16Shape& shape, Table weight, uint8_t* packed) {
  with_type(weight.element, [&](auto type) {
    const auto* all = static_cast<const decltype(type)*>(weight.data);
    for_each_group(pool, shape, packed, [&](int64_t output, int64_t, int64_t start, int64_t count, uint8_t* quads) {
      alignas(kCacheLine) float values[kInt16Group];
      alignas(kCacheLine) int16_t codes[kInt16Group];
      const int64_t length = round_up(count, kInt16Block);
      widen(all + output * shape.inputs + start, count, values);
      std::fill(values + count, values + length, 0.0f);
      float scale = 0;
      for (int64_t k = 0; k < length; k += kInt16Block) {
        const float least = int16_scale(values + k, Shorts::kMostNorm);
        if (std::isnan(least) || least > scale) scale = least;
      }
      scale = power_of_two_from(scale);
      for (int64_t k = 0; k < length; k += kInt16Block) round_to_shorts(values + k, scale, codes + k);
      uint8_t* to = quads + output % kPanel * 4;
      for (int64_t k = 0; k < round_up(count, 4); k += 2, to += Shorts::kQuadBytes / 2) std::memcpy(to, codes + k, 4);
      return scale;
    });
  });
}

void pack_int16(Pool& pool, const Int16Shape& shape, const uint8_t* codes, const float* scales, uint8_t* packed) {
  static const Recodings kRecodings = recodings();
  const int64_t groups = shape.groups();
  for_each_group(pool, shape, packed, [&](int64_t output, int64_t group, int64_t start, int64_t count, uint8_t* quads) {
    const uint8_t* from = codes + output * shape.inputs + start;
    uint8_t largest = 0;
    for (int64_t k = 0; k < count; ++k) largest = std::max<uint8_t>(largest, from[k] & 0x7F);
    if (largest == 0x7F) return NAN;
    int doublings = 0;
    while (largest != 0 && kRecodings[doublings][largest] < 0xF0) ++doublings;
    const uint8_t* recoded = kRecodings[doublings].data();
    const int64_t whole = count / 4 * 4;
    uint8_t* to = quads + Fp8Codes::place_of(output % kPanel, 0);
    for (int64_t k = 0; k < whole; k += 4, to += Fp8Codes::kQuadBytes) {
      NYBBLE_UNROLL for (int j = 0; j < 4; ++j) to[Fp8Codes::place_of(0, j)] = recoded[from[k + j]];
    }
    for (int64_t k = whole; k < count; ++k) to[Fp8Codes::place_of(0, k - whole)] = recoded[from[k]];
    return scales[output * groups + group] / (Fp8Codes::kUnits * (1 << doublings));
  });
}

void dequantize_fp8_codes(const PackedWeight& weight, const uint8_t* panel, int output, float* to) {
  static const auto kValues = [] {
    std::array<float, 256> values;
    for (int code = 0; code < 256; ++code) values[code] = magnitude_of(code >> 1) * (code % 2 == 1 ? -1 : 1);
    return values;
  }();
  for (int64_t start = 0; start < weight.inputs; start += weight.group_size) {
    const float scale = read<float>(panel + output * sizeof(float)) * Fp8Codes::kUnits;
    const int64_t count = std::min(weight.group_size, weight.inputs - start);
    panel += kScaleBytes;
    for (int64_t k = 0; k < count; ++k) to[start + k] = scale * kValues[panel[Fp8Codes::place_of(output, k)]];
    panel += count / 4 * Fp8Codes::kQuadBytes;
  }
}

}  // namespace NYBBLE_ISA
