// Checks the arguments of packing, of products with weights, and of experts.
//
// A PackedWeight holds bare addresses, so whoever asks for one keeps the arrays alive.

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace NYBBLE_ISA {
namespace checked {

IntegerShape integer_shape(int bits, int64_t outputs, int64_t groups, int64_t group_size) {
  require(bits == 4 || bits == 8, "bits", "is not 4 or 8");
  require(outputs > 0 && groups > 0, "the weight", "is empty");
  require(group_size > 0 && group_size % 32 == 0, "group_size", "is not a multiple of 32");
  return {bits, outputs, groups, group_size};
}

PackedWeight pack_integers(Kernels& kernels, IntegerShape shape, Array codes, Array scales, Array zeros, int64_t inputs,
                           MaybeArray order, MaybeArray bias, bool exact, Array packed) {
  const int64_t length = shape.groups * shape.group_size;
  const auto* from = data_of<const uint8_t>(codes, "codes", {length, shape.outputs});
  const auto* factors = data_of<const float>(scales, "scales", {shape.groups, shape.outputs});
  const auto* offsets = data_of<const uint8_t>(zeros, "zeros", {shape.groups, shape.outputs});
  const auto* sources = data_or_null<int32_t>(order, "order", length);
  auto* to = data_of<uint8_t>(packed, "packed", {packed_bytes(shape)});
  require(order || inputs == length, "inputs", "are not whole groups");
  if (order) check_indices("input", sources, length, -1, inputs);
  kernels.run([&](Pool& pool) { NYBBLE_ISA::pack_integers(pool, shape, from, factors, offsets, to); });
  return integer_weight(shape, to, inputs, sources, data_or_null<float>(bias, "bias", shape.outputs), exact);
}

PackedWeight pack_floats(Kernels& kernels, Array weight, MaybeArray bias, Array packed) {
  const Table table = table_of(weight, "weight");
  check_layout(packed, "packed", {panel_count(table.rows), table.width, panel_width()}, 0);
  require(packed.dtype() == weight.dtype(), "packed", "differs from the weight in type");
  kernels.run([&](Pool& pool) { NYBBLE_ISA::pack_floats(pool, table, packed.data()); });
  return float_weight(packed.data(), table.element, table.width, table.rows,
                      data_or_null<float>(bias, "bias", table.rows));
}

Fp8Shape fp8_shape(int64_t outputs, int64_t inputs, int64_t group_size) {
  require(outputs > 0 && inputs > 0, "the weight", "is empty");
  require(group_size > 0, "group_size", "is not positive");
  return {outputs, inputs, std::min(group_size, inputs)};
}

PackedWeight pack_fp8(Kernels& kernels, Fp8Shape shape, Array codes, Array scales, MaybeArray bias, Array packed) {
  const auto* from = data_of<const uint8_t>(codes, "codes", {shape.outputs, shape.inputs});
  const auto* factors = data_of<const float>(scales, "scales", {shape.outputs, shape.groups()});
  auto* to = data_of<uint8_t>(packed, "packed", {packed_bytes(shape)});
  kernels.run([&](Pool& pool) { NYBBLE_ISA::pack_fp8(pool, shape, from, factors, to); });
  return fp8_weight(shape, to, data_or_null<float>(bias, "bias", shape.outputs));
}

void linear(Kernels& kernels, Array x, const PackedWeight& weight, Array y) {
  const auto input = rows_of<const float>(x, "x", kAny, weight.inputs);
  kernels.submit(x, NYBBLE_ISA::linear, input, weight, rows_of<float>(y, "y", x.shape(0), weight.outputs));
}

void table_matmul(Kernels& kernels, Array x, Array weight, MaybeArray chosen, MaybeArray bias, Array y) {
  const Table table = table_of(weight, "weight");
  const auto input = rows_of<const float>(x, "x", kAny, table.width);
  const auto output = rows_of<float>(y, "y", x.shape(0), chosen ? kAny : table.rows);
  kernels.submit(x, NYBBLE_ISA::table_matmul, input, table, data_or_null<int32_t>(chosen, "chosen", output.width),
                 data_or_null<float>(bias, "bias", output.width), output);
}

void route(Kernels& kernels, Array logits, bool sigmoid, bool normalize, float scale, int64_t groups,
           int64_t chosen_groups, int64_t group_leaders, MaybeArray bias, Array chosen, Array weights) {
  const auto input = rows_of<const float>(logits, "logits");
  const auto numbers = rows_of<int32_t>(chosen, "chosen", logits.shape(0));
  require(numbers.width <= input.width, "chosen", "outnumber the experts");
  require(groups > 0 && input.width % groups == 0, "groups", "do not divide the experts");
  require(chosen_groups > 0 && chosen_groups <= groups, "chosen_groups", "are not some of the groups");
  require(group_leaders > 0 && group_leaders <= input.width / groups, "group_leaders", "are not some of a group");
  const Routing routing{numbers.width, sigmoid, normalize, scale, groups, chosen_groups, group_leaders};
  kernels.submit(logits, NYBBLE_ISA::route, input, routing, data_or_null<float>(bias, "bias", input.width), numbers,
                 rows_of<float>(weights, "weights", logits.shape(0), numbers.width));
}

Experts experts_of(const std::vector<std::optional<std::tuple<PackedWeight, PackedWeight, PackedWeight>>>& weights) {
  std::vector<Expert> all;
  std::vector<int32_t> places;
  for (const auto& held : weights) {
    places.push_back(held ? static_cast<int32_t>(all.size()) : Experts::kElsewhere);
    if (!held) continue;
    const auto& [gate, up, down] = *held;
    all.push_back({gate, up, down});
    const int64_t inputs = all[0].gate.inputs, width = all[0].gate.outputs;
    require(gate.inputs == inputs && up.inputs == inputs && gate.outputs == width && up.outputs == width &&
                down.inputs == width && down.outputs == all[0].down.outputs,
            "experts", "are not of one shape");
  }
  require(!all.empty(), "experts", "are missing");
  return Experts(std::move(all), std::move(places));
}

void experts(Kernels& kernels, Array x, Array chosen, Array weights, const Experts& layer, Array y) {
  const auto input = rows_of<const float>(x, "x", kAny, layer.all[0].gate.inputs);
  const auto numbers = rows_of<const int32_t>(chosen, "chosen", x.shape(0));
  kernels.submit(x, NYBBLE_ISA::experts, input, numbers, like(weights, "weights", chosen), &layer,
                 rows_of<float>(y, "y", x.shape(0), layer.all[0].down.outputs));
}

}  // namespace checked

void bind_products(nanobind::module_& module, nanobind::class_<Kernels>& kernels) {
  using nanobind::arg;
  module.attr("PANEL") = panel_width();
  nanobind::class_<PackedWeight>(module, "PackedWeight");
  nanobind::class_<Experts>(module, "Experts").def(nanobind::new_(&checked::experts_of));
  nanobind::class_<IntegerShape>(module, "IntegerShape")
      .def(nanobind::new_(&checked::integer_shape))
      .def_prop_ro("packed_bytes", nanobind::overload_cast<IntegerShape>(&packed_bytes));
  nanobind::class_<Fp8Shape>(module, "Fp8Shape")
      .def(nanobind::new_(&checked::fp8_shape))
      .def_prop_ro("packed_bytes", nanobind::overload_cast<Fp8Shape>(&packed_bytes));
  kernels
      .def("pack_integers", &checked::pack_integers, arg(), arg(), arg(), arg(), arg(), arg().none(), arg().none(),
           arg(), arg())
      .def("pack_floats", &checked::pack_floats, arg(), arg().none(), arg())
      .def("pack_fp8", &checked::pack_fp8, arg(), arg(), arg(), arg().none(), arg())
      .def("linear", &checked::linear)
      .def("table_matmul", &checked::table_matmul, arg(), arg(), arg().none(), arg().none(), arg())
      .def("route", &checked::route, arg(), arg(), arg(), arg(), arg(), arg(), arg(), arg().none(), arg(), arg())
      .def("experts", &checked::experts);
}

}  // namespace NYBBLE_ISA
