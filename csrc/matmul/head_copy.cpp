// The 4-bit copy of an LM head, for sampling/shortlist.cpp. It is rounded to nearest, straight into panels.

#include "matmul/integer_panels.h"
#include "runtime/scratch.h"

namespace NYBBLE_ISA {
namespace {

// Each of these writes the weights of a panel's outputs, as [inputs, kPanel].

void read_panel(const PackedWeight& head, int64_t panel, float* to) {
  dequantize_panel(head, head.panels + panel * head.panel_bytes, to);
}

void read_panel(const Table& head, int64_t panel, float* to) {
  with_type(head.element, [&](auto type) {
    for (int64_t start = 0; start < head.width; start += kShortBlock) {
      float block[kPanel][kShortBlock];
      for (int n = 0; n < kPanel; ++n) {
        const int64_t row = std::min(panel * kPanel + n, head.rows - 1);
        const auto* from = static_cast<const decltype(type)*>(head.data) + row * head.width + start;
        __builtin_prefetch(from + 4 * kShortBlock);
        widen(from, kShortBlock, block[n]);
      }
      for (int k = 0; k < kShortBlock; ++k) {
        for (int n = 0; n < kPanel; ++n) to[(start + k) * kPanel + n] = block[n][k];
      }
    }
  });
}

// Writes a group's header and codes, for one vector of outputs.
void round_group(const float* weights, int64_t size, uint8_t* to) {
  Floats below = {}, above = {}, spoiled = {};  // A value that is not finite makes the scale NaN.
  for (int64_t k = 0; k < size; ++k) {
    const Floats x = load(weights + k * kPanel);
    below = max(-x, below), above = max(x, above), spoiled = multiply_add(x, Floats{}, spoiled);
  }
  const Floats top = splat(15.0f);
  const Ints scale_bits = (Ints)(max((above + below) / top, splat(1e-30f)) + spoiled) & splat(~0xFF);
  const Floats inverse = splat(1.0f) / (Floats)scale_bits;
  const auto code_of = [&](Floats value) { return round_to_ints(min(max(value, Floats{}), top)); };
  const Ints zero = code_of(below * inverse), header = scale_bits | zero;
  std::memcpy(to, &header, sizeof header);
  for (int64_t k = 0; k < size; k += 8) {
    Ints step = {};
    NYBBLE_UNROLL for (int j = 0; j < 8; ++j) {
      const Ints code = code_of(multiply_add(load(weights + (k + j) * kPanel), inverse, to_floats(zero)));
      step = step | shift_left(code, j % 4 * 8 + j / 4 * 4);
    }
    std::memcpy(to += kStepBytes, &step, sizeof step);
  }
}

}  // namespace

void copy_head(Pool& pool, const IntegerShape& shape, const Head& head, uint8_t* packed) {
  pool.for_each(divide_up(shape.outputs, kPanel), 1, [&](int64_t panel) {
    static thread_local Scratch<float> scratch;
    float* const weights = scratch.reserve(shape.rows() * kPanel);
    std::visit([&](const auto& each) { read_panel(each, panel, weights); }, head);
    for (int64_t group = 0; group < shape.groups; ++group) {
      uint8_t* const to = packed + panel * group_start(shape, shape.groups) + group_start(shape, group);
      for (int c = 0; c < kColumns; ++c) {
        round_group(weights + group * shape.group_size * kPanel + c * kLanes, shape.group_size, to + c * kVectorBytes);
      }
    }
  });
}

}  // namespace NYBBLE_ISA
