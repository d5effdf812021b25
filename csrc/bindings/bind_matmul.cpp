// Checks the arguments of packing, of matrix products, and of experts.
//
// A PackedWeight holds bare addresses, so whoever asks for one keeps the arrays alive.

#include <nanobind/stl/array.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"

namespace NYBBLE_ISA {
namespace checked {

IntegerShape integer_shape(int bits, int64_t outputs, int64_t groups, int64_t group_size, ScaleType scale_type,
                           int zero_point, bool has_offsets, int64_t super_groups, ScaleType super_type,
                           std::optional<CodeTable> table) {
  require((bits >= 2 && bits <= 6) || bits == 8, "bits", "is not 2 to 6, or 8");
  require_size(outputs, "outputs");
  require_size(groups, "groups");
  require_size(group_size, "group_size");
  require_size(groups * group_size, "the number of inputs");
  require(group_size == 16 || group_size % 32 == 0, "group_size", "is neither 16 nor a multiple of 32");
  require(groups * group_size % 32 == 0, "groups", "do not fill blocks of 32");
  require(zero_point >= 0 && zero_point < 1 << bits, "zero_point", "is not a code");
  require_size(super_groups, "super_groups", 0);
  require(scale_type != ScaleType::kWithZero || (zero_point == 0 && super_groups == 0), "scale_type",
          "allows no other zero point, and no super-blocks");
  require(super_type == ScaleType::kFloat32 || super_type == ScaleType::kFloat16, "super_type",
          "is not float32 or float16");
  require(!table || bits == 4, "table", "needs 4 bits");
  return {bits, outputs, groups, group_size, scale_type, zero_point, has_offsets, super_groups, super_type, table};
}

// Scales lie among the codes.
uint8_t* packed_buffer(Arguments& arguments, const Array& packed, int64_t bytes) {
  auto* buffer = arguments.data<uint8_t>(packed, "packed", {bytes});
  require(reinterpret_cast<uintptr_t>(buffer) % alignof(float) == 0, "packed", "is not aligned");
  return buffer;
}

const void* words_in(Arguments& arguments, const Array& codes, CodeLayout layout, const IntegerShape& shape) {
  const int64_t rows = shape.rows(), words = shape.words_an_output(), outputs = shape.outputs;
  require(shape.bits % 4 == 0, "layout", "needs 4 or 8 bits");
  if (layout == CodeLayout::kRows) return arguments.data<const uint32_t>(codes, "codes", {words, outputs});
  if (layout == CodeLayout::kTransposedRows) return arguments.data<const uint32_t>(codes, "codes", {outputs, words});
  require(shape.bits == 4 && outputs % 8 == 0, "layout", "needs 4 bits, and outputs that fill whole words");
  return arguments.data<const uint32_t>(codes, "codes", {rows, outputs / 8});
}

PackedCodes codes_in(Arguments& arguments, const Array& codes, CodeLayout layout, const IntegerShape& shape) {
  if (layout != CodeLayout::kBytes) return {words_in(arguments, codes, layout, shape), layout};
  return {arguments.data<const uint8_t>(codes, "codes", {shape.rows(), shape.outputs}), layout};
}

// A block's codes and bytes, its planes, and whether its codes are signed. Each piece has a row for each output.
using BlockLayout = std::tuple<int64_t, int64_t, std::vector<std::array<int64_t, 3>>, bool>;

BlockCodes codes_in(Arguments& arguments, const std::vector<Array>& pieces, const BlockLayout& layout,
                    const IntegerShape& shape) {
  const auto& [size, bytes, planes, is_signed] = layout;
  require(size > 0 && size % 32 == 0 && shape.rows() % size == 0, "layout", "has blocks that do not divide the rows");
  require_size(bytes, "layout");
  BlockCodes codes{{}, size, bytes, {}, is_signed};
  int64_t all_bits = 0;
  for (const auto& [offset, bits, run] : planes) {
    require(bits > 0 && 8 % bits == 0 && (all_bits += bits) <= 8, "layout", "has planes that do not fit a byte");
    const int64_t length = size * bits / 8;
    require(offset >= 0 && offset <= bytes - length, "layout", "has a plane outside its block");
    require(run > 0 && length % run == 0 && (run % 4 == 0 || (run == 1 && bits == 1)), "layout", "has an unknown run");
    codes.planes.push_back({offset, bits, run});
  }
  require(all_bits >= shape.bits, "layout", "has too few bits");
  for (const Array& piece : pieces) {
    const auto rows = arguments.rows<const uint8_t>(piece, "codes", kAny, shape.rows() / size * bytes);
    require(static_cast<int64_t>(codes.outputs.size() + piece.shape(0)) <= shape.outputs, "codes",
            "have too many outputs");
    for (size_t n = 0; n < piece.shape(0); ++n) codes.outputs.push_back(rows[n]);
  }
  require(static_cast<int64_t>(codes.outputs.size()) == shape.outputs, "codes", "have too few outputs");
  return codes;
}

// Factors are [groups, outputs], or the transpose if `by_output`. Those of 16 bits come as uint16, whatever their type.
template <typename Codes, typename Layout>
PackedWeight pack_integers(Kernels& kernels, const IntegerShape& shape, Codes codes, Layout layout, Array scales,
                           MaybeArray zeros, MaybeArray offsets, MaybeArray super_scales, MaybeArray super_offsets,
                           bool by_output, int64_t inputs, MaybeArray order, MaybeArray bias, int activation_bits,
                           Array packed) {
  Arguments arguments;
  const auto from = codes_in(arguments, codes, layout, shape);
  const auto take = [&](auto type, const MaybeArray& array, const char* name, int64_t groups) -> Factors {
    require(array.has_value() == (groups > 0), name, "do not fit the shape");
    if (!array) return {};
    const auto rows = arguments.rows<const decltype(type)>(*array, name, by_output ? shape.outputs : groups,
                                                           by_output ? groups : shape.outputs);
    return {rows.data, by_output ? 1 : rows.stride, by_output ? rows.stride : 1};
  };
  const auto take_as = [&](ScaleType type, const MaybeArray& array, const char* name, int64_t groups) {
    if (size_of(type) == 4) return take(float{}, array, name, groups);
    return size_of(type) == 2 ? take(uint16_t{}, array, name, groups) : take(int8_t{}, array, name, groups);
  };
  const int64_t length = shape.rows(), groups = shape.groups;
  const int64_t supers = shape.super_groups == 0 ? 0 : (groups + shape.super_groups - 1) / shape.super_groups;
  const GroupFactors factors{take_as(shape.scale_type, scales, "scales", groups),
                             take(uint8_t{}, zeros, "zeros", shape.scale_type == ScaleType::kWithZero ? groups : 0),
                             take_as(shape.scale_type, offsets, "offsets", shape.has_offsets ? groups : 0),
                             take_as(shape.super_type, super_scales, "super_scales", supers),
                             take_as(shape.super_type, super_offsets, "super_offsets", shape.has_offsets ? supers : 0)};
  const auto* sources = arguments.data_or_null<int32_t>(order, "order", length);
  const auto* added = arguments.data_or_null<float>(bias, "bias", shape.outputs);
  auto* to = packed_buffer(arguments, packed, packed_bytes(shape));
  require_size(inputs, "inputs");
  require(activation_bits == 8 || activation_bits == 16 || activation_bits == 32, "activation_bits",
          "is not 8, 16 or 32");
  require(order || inputs == length, "inputs", "are not whole groups");
  const auto own_order = order ? std::make_shared<const Order>(sources, sources + length) : nullptr;
  if (order) check_indices(own_order->data(), length, {"input", -1, inputs});
  kernels.run([&](Pool& pool) { NYBBLE_ISA::pack_integers(pool, shape, from, factors, to); });
  return integer_weight(shape, to, inputs, own_order, added, activation_bits);
}

void round_to_integers(Kernels& kernels, IntegerShape shape, Array weight, Array words, Array scales, Array zeros) {
  Arguments arguments;
  require(shape.is_plain() && shape.group_size % 32 == 0, "shape", "is not one that rounding gives");
  const int64_t inputs = shape.rows();
  const Table table{weight.data(), arguments.floats(weight, "weight", {shape.outputs, inputs}), shape.outputs, inputs};
  auto* codes = arguments.data<uint32_t>(words, "words", {shape.outputs, shape.words_an_output()});
  auto* factors = arguments.data<float>(scales, "scales", {shape.groups, shape.outputs});
  auto* offsets = arguments.data<uint8_t>(zeros, "zeros", {shape.groups, shape.outputs});
  kernels.run([&](Pool& pool) { NYBBLE_ISA::round_to_integers(pool, shape, table, codes, factors, offsets); });
}

PackedWeight copy_head(Kernels& kernels, IntegerShape shape, HeadWeight weight, Array packed) {
  Arguments arguments;
  require(shape.is_plain() && shape.bits == 4 && shape.group_size % 32 == 0, "shape", "is not one of a head's copy");
  const Head head = arguments.head(weight, shape.rows(), shape.outputs);
  auto* to = packed_buffer(arguments, packed, packed_bytes(shape));
  kernels.run([&](Pool& pool) { NYBBLE_ISA::copy_head(pool, shape, head, to); });
  return integer_weight(shape, to, shape.rows(), nullptr, nullptr, 8);
}

PackedWeight pack_floats(Kernels& kernels, Array weight, MaybeArray bias, Array packed) {
  Arguments arguments;
  const Table table = arguments.table(weight, "weight");
  const auto* added = arguments.data_or_null<float>(bias, "bias", table.rows);
  const Element element =
      arguments.floats(packed, "packed", {panel_count(table.rows), table.width, panel_width()}, Use::kWritten);
  require(element == table.element, "packed", "differs from the weight in type");
  kernels.run([&](Pool& pool) { NYBBLE_ISA::pack_floats(pool, table, packed.data()); });
  return float_weight(packed.data(), element, table.width, table.rows, added);
}

Fp8Shape fp8_shape(int64_t outputs, int64_t inputs, int64_t group_size) {
  require_size(outputs, "outputs");
  require_size(inputs, "inputs");
  require(group_size > 0, "group_size", "is not positive");
  return {outputs, inputs, std::min(group_size, inputs)};
}

PackedWeight pack_fp8(Kernels& kernels, Fp8Shape shape, Array codes, Array scales, MaybeArray bias, Array packed) {
  Arguments arguments;
  const auto* from = arguments.data<const uint8_t>(codes, "codes", {shape.outputs, shape.inputs});
  const auto* factors = arguments.data<const float>(scales, "scales", {shape.outputs, shape.groups()});
  const auto* added = arguments.data_or_null<float>(bias, "bias", shape.outputs);
  auto* to = packed_buffer(arguments, packed, packed_bytes(shape));
  kernels.run([&](Pool& pool) { NYBBLE_ISA::pack_fp8(pool, shape, from, factors, to); });
  return fp8_weight(shape, to, added);
}

Int16Shape int16_shape(int64_t outputs, int64_t inputs, std::optional<int64_t> fp8_group_size) {
  require_size(outputs, "outputs");
  require_size(inputs, "inputs");
  const int64_t size = fp8_group_size.value_or(kInt16Group);
  require(size >= inputs || (size > 0 && size % 32 == 0), "group_size", "is not a multiple of 32");
  return {fp8_group_size.has_value(), outputs, inputs, size < inputs ? size : (inputs + 31) / 32 * 32};
}

// With scales, the weight is FP8 codes.
PackedWeight pack_int16(Kernels& kernels, Int16Shape shape, Array weight, MaybeArray scales, MaybeArray bias,
                        Array packed) {
  Arguments arguments;
  require(scales.has_value() == shape.is_fp8, "scales", "do not fit the shape");
  const auto* added = arguments.data_or_null<float>(bias, "bias", shape.outputs);
  const int64_t outputs = shape.outputs, inputs = shape.inputs;
  const auto pack = [&](auto... from) {
    auto* to = packed_buffer(arguments, packed, packed_bytes(shape));
    kernels.run([&](Pool& pool) { NYBBLE_ISA::pack_int16(pool, shape, from..., to); });
    return int16_weight(shape, to, added);
  };
  if (!scales)
    return pack(Table{weight.data(), arguments.floats(weight, "weight", {outputs, inputs}), outputs, inputs});
  return pack(arguments.data<const uint8_t>(weight, "codes", {outputs, inputs}),
              arguments.data<const float>(*scales, "scales", {outputs, shape.groups()}));
}

void gated_linear(Kernels& kernels, Array x, const PackedWeight& weight, Activation activation, Array y) {
  Arguments arguments;
  require(weight.outputs % (2 * panel_width()) == 0, "weight", "has halves that are not whole panels");
  arguments.weight(weight);
  const auto input = arguments.rows<const float>(x, "x", kAny, weight.inputs);
  kernels.submit(arguments, x, NYBBLE_ISA::gated_linear, input, weight, activation,
                 arguments.rows<float>(y, "y", x.shape(0), weight.outputs / 2));
}

void linear(Kernels& kernels, Array x, const PackedWeight& weight, Array y) {
  Arguments arguments;
  arguments.weight(weight);
  const auto input = arguments.rows<const float>(x, "x", kAny, weight.inputs);
  kernels.submit(arguments, x, NYBBLE_ISA::linear, input, weight,
                 arguments.rows<float>(y, "y", x.shape(0), weight.outputs));
}

void embed_packed(Kernels& kernels, Array token_ids, const PackedWeight& weight, int64_t before, int64_t after,
                  Array y) {
  Arguments arguments;
  require(weight.dequantize != nullptr, "weight", "is not quantized");
  arguments.weight(weight);
  const auto output = arguments.rows<float>(y, "y", kAny, weight.inputs);
  require_size(before, "before", 0);
  require_size(after, "after", 0);
  const Bounds vocabulary{"token id", -1, before + weight.outputs + after};
  kernels.submit(arguments, y, NYBBLE_ISA::embed_packed,
                 arguments.index_a_row(token_ids, "token_ids", y.shape(0), vocabulary), weight, before, output);
}

void add_low_rank(Kernels& kernels, Array x, Array slots, Array down, Array up, Array ranks, Array y) {
  Arguments arguments;
  const auto input = arguments.rows<const float>(x, "x");
  const auto output = arguments.rows<float>(y, "y", x.shape(0));
  const Element element = arguments.floats(down, "down", {kAny, kAny, input.width});
  const int64_t count = down.shape(0), most_rank = down.shape(1);
  require(arguments.floats(up, "up", {count, most_rank, output.width}) == element, "up", "differs from down in type");
  const auto* own_ranks = arguments.indices(ranks, "ranks", count, {"adapter rank", 0, most_rank + 1});
  const auto* own_slots = arguments.index_a_row(slots, "slots", x.shape(0), {"adapter slot", -1, count});
  const LoraSlots updates{down.data(), up.data(), element, own_ranks, count, most_rank};
  kernels.submit(arguments, x, NYBBLE_ISA::add_low_rank, input, own_slots, updates, output);
}

void table_matmul(Kernels& kernels, Array x, Array weight, MaybeArray bias, Array y) {
  Arguments arguments;
  const Table table = arguments.table(weight, "weight");
  const auto input = arguments.rows<const float>(x, "x", kAny, table.width);
  const auto output = arguments.rows<float>(y, "y", x.shape(0), table.rows);
  kernels.submit(arguments, x, NYBBLE_ISA::table_matmul, input, table, nullptr,
                 arguments.data_or_null<float>(bias, "bias", output.width), output);
}

void route(Kernels& kernels, Array logits, bool sigmoid, bool normalize, float scale, int64_t groups,
           int64_t topk_groups, int64_t scores_per_group, MaybeArray bias, MaybeArray scales, Array chosen,
           Array weights) {
  Arguments arguments;
  const auto input = arguments.rows<const float>(logits, "logits");
  const auto numbers = arguments.rows<int32_t>(chosen, "chosen", logits.shape(0));
  require(numbers.width <= input.width, "chosen", "outnumber the experts");
  require(groups > 0 && input.width % groups == 0, "groups", "do not divide the experts");
  require(topk_groups > 0 && topk_groups <= groups, "topk_groups", "are not some of the groups");
  require(scores_per_group > 0 && scores_per_group <= input.width / groups, "scores_per_group",
          "are not some of a group");
  const Routing routing{numbers.width, sigmoid, normalize, scale, groups, topk_groups, scores_per_group};
  kernels.submit(arguments, logits, NYBBLE_ISA::route, input, routing,
                 arguments.data_or_null<float>(bias, "bias", input.width),
                 arguments.data_or_null<float>(scales, "scales", input.width), numbers,
                 arguments.rows<float>(weights, "weights", logits.shape(0), numbers.width));
}

using GateUpDown = std::tuple<std::optional<PackedWeight>, PackedWeight, PackedWeight>;

Experts experts_of(const std::vector<std::optional<GateUpDown>>& weights) {
  std::vector<Expert> all;
  std::vector<int32_t> places;
  for (const auto& held : weights) {
    places.push_back(held ? static_cast<int32_t>(all.size()) : Experts::kElsewhere);
    if (!held) continue;
    const auto& [gate, up, down] = *held;
    all.push_back({gate, up, down});
    const int64_t inputs = all[0].up.inputs, width = all[0].up.outputs;
    const auto widens = [&](const PackedWeight& weight) { return weight.inputs == inputs && weight.outputs == width; };
    require(gate.has_value() == all[0].gate.has_value() && (!gate || widens(*gate)) && widens(up) &&
                down.inputs == width && down.outputs == all[0].down.outputs,
            "experts", "are not of one shape");
  }
  require(!all.empty(), "experts", "are missing");
  return Experts(std::move(all), std::move(places));
}

void experts(Kernels& kernels, Array x, Array chosen, Array weights, const Experts& layer, Activation function,
             float limit, float offset, Array y) {
  Arguments arguments;
  require(limit > 0, "limit", "is not positive");
  for (const Expert& expert : layer.all) {
    if (expert.gate) arguments.weight(*expert.gate);
    arguments.weight(expert.up);
    arguments.weight(expert.down);
  }
  const int64_t count = layer.places.size();
  const auto input = arguments.rows<const float>(x, "x", kAny, layer.all[0].up.inputs);
  const auto numbers = arguments.rows_of_indices(chosen, "chosen", x.shape(0), {"expert", 0, count});
  require(numbers.width <= count, "chosen", "outnumber the experts");
  kernels.submit(arguments, x, NYBBLE_ISA::experts, input, numbers, arguments.like(weights, "weights", chosen), &layer,
                 ExpertActivation{function, limit, offset},
                 arguments.rows<float>(y, "y", x.shape(0), layer.all[0].down.outputs));
}

}  // namespace checked

void bind_matmul(nanobind::module_& module, nanobind::class_<Kernels>& kernels) {
  using nanobind::arg;
  module.attr("PANEL") = panel_width();
  nanobind::class_<PackedWeight>(module, "PackedWeight");
  nanobind::class_<Experts>(module, "Experts").def(nanobind::new_(&checked::experts_of));
  nanobind::enum_<ScaleType>(module, "ScaleType")
      .value("float32", ScaleType::kFloat32)
      .value("float16", ScaleType::kFloat16)
      .value("bfloat16", ScaleType::kBFloat16)
      .value("int8", ScaleType::kInt8)
      .value("with_zero", ScaleType::kWithZero);
  nanobind::class_<IntegerShape>(module, "IntegerShape")
      .def(nanobind::new_(&checked::integer_shape), arg(), arg(), arg(), arg(),
           arg("scale_type") = ScaleType::kWithZero, arg("zero_point") = 0, arg("has_offsets") = false,
           arg("super_groups") = 0, arg("super_type") = ScaleType::kFloat32, arg("table") = nanobind::none())
      .def_prop_ro("packed_bytes", nanobind::overload_cast<const IntegerShape&>(&packed_bytes));
  nanobind::enum_<CodeLayout>(module, "CodeLayout")
      .value("bytes", CodeLayout::kBytes)
      .value("rows", CodeLayout::kRows)
      .value("transposed_rows", CodeLayout::kTransposedRows)
      .value("interleaved_columns", CodeLayout::kInterleavedColumns);
  nanobind::class_<Fp8Shape>(module, "Fp8Shape")
      .def(nanobind::new_(&checked::fp8_shape))
      .def_prop_ro("packed_bytes", nanobind::overload_cast<Fp8Shape>(&packed_bytes));
  nanobind::class_<Int16Shape>(module, "Int16Shape")
      .def(nanobind::new_(&checked::int16_shape), arg(), arg(), arg("fp8_group_size") = nanobind::none())
      .def_prop_ro("packed_bytes", nanobind::overload_cast<const Int16Shape&>(&packed_bytes));
  const auto define_packing = [&](auto function) {
    const auto given = arg();
    const auto maybe = arg().none();
    kernels.def("pack_integers", function, given, given, given, given, maybe, maybe, maybe, maybe, given, given, maybe,
                maybe, given, given);
  };
  define_packing(&checked::pack_integers<Array, CodeLayout>);
  define_packing(&checked::pack_integers<std::vector<Array>, checked::BlockLayout>);
  kernels.def("round_to_integers", &checked::round_to_integers)
      .def("copy_head", &checked::copy_head)
      .def("pack_floats", &checked::pack_floats, arg(), arg().none(), arg())
      .def("pack_fp8", &checked::pack_fp8, arg(), arg(), arg(), arg().none(), arg())
      .def("pack_int16", &checked::pack_int16, arg(), arg(), arg().none(), arg().none(), arg())
      .def("gated_linear", &checked::gated_linear)
      .def("linear", &checked::linear)
      .def("embed_packed", &checked::embed_packed)
      .def("add_low_rank", &checked::add_low_rank)
      .def("table_matmul", &checked::table_matmul, arg(), arg(), arg().none(), arg())
      .def("route", &checked::route, arg(), arg(), arg(), arg(), arg(), arg(), arg(), arg().none(), arg().none(), arg(),
           arg())
      .def("experts", &checked::experts);
}

}  // namespace NYBBLE_ISA
