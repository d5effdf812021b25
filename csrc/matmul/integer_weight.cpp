// Chooses the kernel for an integer weight.

#include "matmul/integer_panels.h"

namespace NYBBLE_ISA {
namespace {

bool fits_bytes(const CodeTable& table) {
  return std::all_of(table.begin(), table.end(), [](float x) { return x == std::floor(x) && x >= -128 && x < 128; });
}

bool fits_long_blocks(const IntegerShape& shape) { return shape.is_plain() && shape.group_size % kLongBlock == 0; }

bool fits_int16(const IntegerShape& shape) {
  const bool is_plain_table = shape.table && shape.zero_point == 0 && shape.scale_type != ScaleType::kWithZero;
  return (shape.bits == 8 || is_plain_table) && !shape.has_offsets && shape.group_size % kShortBlock == 0;
}

}  // namespace

int64_t packed_bytes(const IntegerShape& shape) {
  return divide_up(shape.outputs, kPanel) * group_start(shape, shape.groups);
}

PackedWeight integer_weight(const IntegerShape& shape, const uint8_t* packed, int64_t inputs,
                            std::shared_ptr<const Order> order, const float* bias, int activation_bits) {
  PackedWeight weight{packed, group_start(shape, shape.groups), inputs, shape.outputs, shape.group_size, bias};
  weight.format.length = shape.rows(), weight.format.order = order ? order->data() : nullptr;
  weight.dequantize = dequantize_integers, weight.order = std::move(order), weight.integers = shape;
  if (activation_bits == 8 && (!shape.table || fits_bytes(*shape.table))) {
    fits_long_blocks(shape) ? use_long_blocks(weight) : use_short_blocks(weight);
  } else {
    activation_bits == 16 && fits_int16(shape) ? use_int16(weight) : use_floats(weight);
  }
  return weight;
}

}  // namespace NYBBLE_ISA
