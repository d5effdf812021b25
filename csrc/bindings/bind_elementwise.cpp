// Checks the arguments of the embedding, the norms and the elementwise operations.

#include "bindings/bindings.h"

namespace NYBBLE_ISA {
namespace checked {

void embed(Kernels& kernels, Array token_ids, Array weight, int64_t before, int64_t after, Array y) {
  Arguments arguments;
  const Table table = arguments.table(weight, "weight");
  const auto output = arguments.rows<float>(y, "y", kAny, table.width);
  require_size(before, "before", -1);  // With -1, the first row is that of the id -1.
  require_size(after, "after", 0);
  const Bounds vocabulary{"token id", -1, before + table.rows + after};
  kernels.submit(arguments, y, NYBBLE_ISA::embed, arguments.index_a_row(token_ids, "token_ids", y.shape(0), vocabulary),
                 table, before, after, output);
}

void add(Kernels& kernels, Array a, Array b, Array y) {
  Arguments arguments;
  const auto output = arguments.rows<float>(y, "y");
  kernels.submit(arguments, y, NYBBLE_ISA::add, arguments.like(a, "a", y), arguments.like(b, "b", y), output);
}

void scale(Kernels& kernels, Array x, float factor, Array y) {
  Arguments arguments;
  const auto output = arguments.rows<float>(y, "y");
  kernels.submit(arguments, y, NYBBLE_ISA::scale, arguments.like(x, "x", y), factor, output);
}

void soft_cap(Kernels& kernels, Array x, float cap, Array y) {
  Arguments arguments;
  const auto output = arguments.rows<float>(y, "y");
  require_positive(cap, "cap");
  kernels.submit(arguments, y, NYBBLE_ISA::soft_cap, arguments.like(x, "x", y), cap, output);
}

// A position only scales a row, so any is sound.
void scale_by_position(Kernels& kernels, Array x, Array positions, float beta, int64_t length, Array y) {
  Arguments arguments;
  const auto output = arguments.rows<float>(y, "y");
  require_size(length, "length");
  kernels.submit(arguments, y, NYBBLE_ISA::scale_by_position, arguments.like(x, "x", y),
                 arguments.rows<const int32_t>(positions, "positions", y.shape(0)), beta, length, output);
}

void rms_norm(Kernels& kernels, Array x, Array weight, float epsilon, Array y) {
  Arguments arguments;
  const auto output = arguments.rows<float>(y, "y");
  const auto* factors = arguments.data<const float>(weight, "weight", {kAny});
  require(output.width % weight.size() == 0, "weight", "does not divide a row");
  kernels.submit(arguments, y, NYBBLE_ISA::rms_norm, arguments.like(x, "x", y), factors, weight.size(), epsilon,
                 output);
}

void add_rms_norm(Kernels& kernels, Array x, Array residual, Array weight, float epsilon, Array total, Array y) {
  Arguments arguments;
  const auto output = arguments.rows<float>(y, "y");
  const auto* factors = arguments.data<const float>(weight, "weight", {kAny});
  require(output.width % weight.size() == 0, "weight", "does not divide a row");
  kernels.submit(arguments, y, NYBBLE_ISA::add_rms_norm, arguments.like(x, "x", y),
                 arguments.like(residual, "residual", y), factors, weight.size(), epsilon,
                 arguments.rows<float>(total, "total", y.shape(0), output.width), output);
}

void gated_rms_norm(Kernels& kernels, Array x, Array gate, Array weight, int64_t size, float epsilon, bool gate_first,
                    Array y) {
  Arguments arguments;
  const auto output = arguments.rows<float>(y, "y");
  require(size > 0 && output.width % size == 0, "size", "does not divide a row");
  kernels.submit(arguments, y, NYBBLE_ISA::gated_rms_norm, arguments.like(x, "x", y), arguments.like(gate, "gate", y),
                 arguments.data<const float>(weight, "weight", {output.width}), size, epsilon, gate_first, output);
}

void square_sums(Kernels& kernels, Array x, int64_t column, Array y) {
  Arguments arguments;
  const auto output = arguments.rows<float>(y, "y");
  require_size(column, "column", 0);
  kernels.submit(arguments, y, NYBBLE_ISA::square_sums, arguments.rows<const float>(x, "x", y.shape(0)), column,
                 output);
}

void divide_by_rms(Kernels& kernels, Array x, Array square_sums, Array weight, int64_t size, float epsilon, Array y) {
  Arguments arguments;
  const auto output = arguments.rows<float>(y, "y");
  require_size(size, "size");
  kernels.submit(arguments, y, NYBBLE_ISA::divide_by_rms, arguments.like(x, "x", y),
                 arguments.rows<const float>(square_sums, "square_sums", y.shape(0), 1),
                 arguments.data<const float>(weight, "weight", {output.width}), size, epsilon, output);
}

void layer_norm(Kernels& kernels, Array x, Array weight, Array bias, float epsilon, Array y) {
  Arguments arguments;
  const auto output = arguments.rows<float>(y, "y");
  kernels.submit(arguments, y, NYBBLE_ISA::layer_norm, arguments.like(x, "x", y),
                 arguments.data<const float>(weight, "weight", {output.width}),
                 arguments.data<const float>(bias, "bias", {output.width}), epsilon, output);
}

void activate(Kernels& kernels, Array x, Activation activation, MaybeArray times, Array y) {
  Arguments arguments;
  const auto output = arguments.rows<float>(y, "y");
  std::optional<Input> factors;
  if (times) factors = arguments.like(*times, "times", y);
  kernels.submit(arguments, y, NYBBLE_ISA::activate, arguments.like(x, "x", y), activation, factors, output);
}

}  // namespace checked

void bind_elementwise(nanobind::module_& module, nanobind::class_<Kernels>& kernels) {
  using nanobind::arg;
  nanobind::enum_<Activation>(module, "Activation")
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("quick_gelu", Activation::kQuickGelu)
      .value("silu", Activation::kSilu)
      .value("sigmoid", Activation::kSigmoid)
      .value("relu2", Activation::kRelu2)
      .value("identity", Activation::kIdentity);
  kernels.def("embed", &checked::embed)
      .def("add", &checked::add)
      .def("scale", &checked::scale)
      .def("soft_cap", &checked::soft_cap)
      .def("scale_by_position", &checked::scale_by_position)
      .def("rms_norm", &checked::rms_norm)
      .def("add_rms_norm", &checked::add_rms_norm)
      .def("gated_rms_norm", &checked::gated_rms_norm)
      .def("square_sums", &checked::square_sums)
      .def("divide_by_rms", &checked::divide_by_rms)
      .def("layer_norm", &checked::layer_norm)
      .def("activate", &checked::activate, arg(), arg(), arg().none(), arg());
}

}  // namespace NYBBLE_ISA
