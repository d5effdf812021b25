// Checks the arguments of packing, of matrix products, and of experts.
//
// A PackedWeight holds bare addresses, so whoever asks for one keeps the arrays alive.

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"

namespace NYBBLE_ISA {
namespace checked {

IntegerShape integer_shape(int bits, int64_t outputs, int64_t groups, int64_t group_size) {
  require(bits == 4 || bits == 8, "bits", "is not 4 or 8");
  require_size(outputs, "outputs");
  require_size(groups, "groups");
  require_size(group_size, "group_size");
  require_size(groups * group_size, "the number of inputs");
  require(group_size % 32 == 0, "group_size", "is not a multiple of 32");
  return {bits, outputs, groups, group_size};
}

// Scales lie among the codes.
uint8_t* packed_buffer(Arguments& arguments, const Array& packed, int64_t bytes) {
  auto* buffer = arguments.data<uint8_t>(packed, "packed", {bytes});
  require(reinterpret_cast<uintptr_t>(buffer) % alignof(float) == 0, "packed", "is not aligned");
  return buffer;
}

const void* codes_in(Arguments& arguments, const Array& codes, CodeLayout layout, IntegerShape shape) {
  const int64_t rows = shape.groups * shape.group_size, words = shape.words_an_output(), outputs = shape.outputs;
  if (layout == CodeLayout::kBytes) return arguments.data<const uint8_t>(codes, "codes", {rows, outputs});
  if (layout == CodeLayout::kRows) return arguments.data<const uint32_t>(codes, "codes", {words, outputs});
  if (layout == CodeLayout::kTransposedRows) return arguments.data<const uint32_t>(codes, "codes", {outputs, words});
  require(shape.bits == 4 && outputs % 8 == 0, "layout", "needs 4 bits, and outputs that fill whole words");
  return arguments.data<const uint32_t>(codes, "codes", {rows, outputs / 8});
}

PackedWeight pack_integers(Kernels& kernels, IntegerShape shape, Array codes, Array scales, Array zeros, int64_t inputs,
                           MaybeArray order, MaybeArray bias, bool exact, Array packed, CodeLayout layout) {
  Arguments arguments;
  const int64_t length = shape.groups * shape.group_size;
  const void* from = codes_in(arguments, codes, layout, shape);
  const auto* factors = arguments.data<const float>(scales, "scales", {shape.groups, shape.outputs});
  const auto* offsets = arguments.data<const uint8_t>(zeros, "zeros", {shape.groups, shape.outputs});
  const auto* sources = arguments.data_or_null<int32_t>(order, "order", length);
  const auto* added = arguments.data_or_null<float>(bias, "bias", shape.outputs);
  auto* to = packed_buffer(arguments, packed, packed_bytes(shape));
  require_size(inputs, "inputs");
  require(order || inputs == length, "inputs", "are not whole groups");
  const auto own_order = order ? std::make_shared<const Order>(sources, sources + length) : nullptr;
  if (order) check_indices(own_order->data(), length, {"input", -1, inputs});
  kernels.run([&](Pool& pool) { NYBBLE_ISA::pack_integers(pool, shape, from, layout, factors, offsets, to); });
  return integer_weight(shape, to, inputs, own_order, added, exact);
}

void round_to_integers(Kernels& kernels, IntegerShape shape, Array weight, Array words, Array scales, Array zeros) {
  Arguments arguments;
  const int64_t inputs = shape.groups * shape.group_size;
  const Table table{weight.data(), arguments.floats(weight, "weight", {shape.outputs, inputs}), shape.outputs, inputs};
  auto* codes = arguments.data<uint32_t>(words, "words", {shape.outputs, shape.words_an_output()});
  auto* factors = arguments.data<float>(scales, "scales", {shape.groups, shape.outputs});
  auto* offsets = arguments.data<uint8_t>(zeros, "zeros", {shape.groups, shape.outputs});
  kernels.run([&](Pool& pool) { NYBBLE_ISA::round_to_integers(pool, shape, table, codes, factors, offsets); });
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

void linear(Kernels& kernels, Array x, const PackedWeight& weight, Array y) {
  Arguments arguments;
  arguments.weight(weight);
  const auto input = arguments.rows<const float>(x, "x", kAny, weight.inputs);
  kernels.submit(arguments, x, NYBBLE_ISA::linear, input, weight,
                 arguments.rows<float>(y, "y", x.shape(0), weight.outputs));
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
           int64_t topk_groups, int64_t scores_per_group, MaybeArray bias, Array chosen, Array weights) {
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
                 arguments.data_or_null<float>(bias, "bias", input.width), numbers,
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

void experts(Kernels& kernels, Array x, Array chosen, Array weights, const Experts& layer, Array y) {
  Arguments arguments;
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
                 arguments.rows<float>(y, "y", x.shape(0), layer.all[0].down.outputs));
}

}  // namespace checked

void bind_matmul(nanobind::module_& module, nanobind::class_<Kernels>& kernels) {
  using nanobind::arg;
  module.attr("PANEL") = panel_width();
  nanobind::class_<PackedWeight>(module, "PackedWeight");
  nanobind::class_<Experts>(module, "Experts").def(nanobind::new_(&checked::experts_of));
  nanobind::class_<IntegerShape>(module, "IntegerShape")
      .def(nanobind::new_(&checked::integer_shape))
      .def_prop_ro("packed_bytes", nanobind::overload_cast<IntegerShape>(&packed_bytes));
  nanobind::enum_<CodeLayout>(module, "CodeLayout")
      .value("bytes", CodeLayout::kBytes)
      .value("rows", CodeLayout::kRows)
      .value("transposed_rows", CodeLayout::kTransposedRows)
      .value("interleaved_columns", CodeLayout::kInterleavedColumns);
  nanobind::class_<Fp8Shape>(module, "Fp8Shape")
      .def(nanobind::new_(&checked::fp8_shape))
      .def_prop_ro("packed_bytes", nanobind::overload_cast<Fp8Shape>(&packed_bytes));
  kernels
      .def("pack_integers", &checked::pack_integers, arg(), arg(), arg(), arg(), arg(), arg().none(), arg().none(),
           arg(), arg(), arg())
      .def("round_to_integers", &checked::round_to_integers)
      .def("pack_floats", &checked::pack_floats, arg(), arg().none(), arg())
      .def("pack_fp8", &checked::pack_fp8, arg(), arg(), arg(), arg().none(), arg())
      .def("linear", &checked::linear)
      .def("add_low_rank", &checked::add_low_rank)
      .def("table_matmul", &checked::table_matmul, arg(), arg(), arg().none(), arg())
      .def("route", &checked::route, arg(), arg(), arg(), arg(), arg(), arg(), arg(), arg().none(), arg(), arg())
      .def("experts", &checked::experts);
}

}  // namespace NYBBLE_ISA
