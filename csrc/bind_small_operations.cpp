// Checks the arguments of the small operations.

#include "bindings.h"

namespace NYBBLE_ISA {
namespace checked {

void embed(Kernels& kernels, Array token_ids, Array weight, int64_t before, int64_t after, Array y) {
  const Table table = table_of(weight, "weight");
  const auto output = rows_of<float>(y, "y", kAny, table.width);
  kernels.submit(y, NYBBLE_ISA::embed, column(token_ids, "token_ids", y), table, before, after, output);
}

void add(Kernels& kernels, Array a, Array b, Array y) {
  const auto output = rows_of<float>(y, "y");
  kernels.submit(y, NYBBLE_ISA::add, like(a, "a", y), like(b, "b", y), output);
}

void scale(Kernels& kernels, Array x, float factor, Array y) {
  const auto output = rows_of<float>(y, "y");
  kernels.submit(y, NYBBLE_ISA::scale, like(x, "x", y), factor, output);
}

void rms_norm(Kernels& kernels, Array x, Array weight, float epsilon, Array y) {
  const auto output = rows_of<float>(y, "y");
  const auto* factors = data_of<const float>(weight, "weight", {kAny});
  require(output.width % weight.size() == 0, "weight", "does not divide a row");
  kernels.submit(y, NYBBLE_ISA::rms_norm, like(x, "x", y), factors, weight.size(), epsilon, output);
}

void layer_norm(Kernels& kernels, Array x, Array weight, Array bias, float epsilon, Array y) {
  const auto output = rows_of<float>(y, "y");
  kernels.submit(y, NYBBLE_ISA::layer_norm, like(x, "x", y), data_of<const float>(weight, "weight", {output.width}),
                 data_of<const float>(bias, "bias", {output.width}), epsilon, output);
}

void activate(Kernels& kernels, Array x, Activation activation, Array y) {
  const auto output = rows_of<float>(y, "y");
  kernels.submit(y, NYBBLE_ISA::activate, like(x, "x", y), activation, output);
}

void gated_silu(Kernels& kernels, Array gate, Array up, Array y) {
  const auto output = rows_of<float>(y, "y");
  kernels.submit(y, NYBBLE_ISA::gated_silu, like(gate, "gate", y), like(up, "up", y), output);
}

void top_k(Kernels&, Array logits, Array values, Array indices) {
  const auto* from = data_of<const float>(logits, "logits", {kAny});
  auto* best = data_of<float>(values, "values", {kAny});
  auto* where = data_of<int32_t>(indices, "indices", {static_cast<int64_t>(values.size())});
  require(values.size() <= logits.size(), "values", "outnumber the logits");
  for (const auto& [value, index] : NYBBLE_ISA::top_k(from, logits.size(), values.size())) {
    *best++ = value;
    *where++ = index;
  }
}

}  // namespace checked

void bind_small_operations(nanobind::module_& module, nanobind::class_<Kernels>& kernels) {
  using nanobind::arg;
  nanobind::enum_<Activation>(module, "Activation")
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("quick_gelu", Activation::kQuickGelu)
      .value("silu", Activation::kSilu);
  kernels.def("embed", &checked::embed)
      .def("add", &checked::add)
      .def("scale", &checked::scale)
      .def("rms_norm", &checked::rms_norm)
      .def("layer_norm", &checked::layer_norm)
      .def("activate", &checked::activate)
      .def("gated_silu", &checked::gated_silu)
      .def("top_k", &checked::top_k);
}

}  // namespace NYBBLE_ISA
