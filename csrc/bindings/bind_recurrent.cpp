// Checks the arguments of the recurrent layers' convolution and scans.

#include <nanobind/stl/array.h>

#include "bindings/bindings.h"

namespace NYBBLE_ISA {
namespace checked {

MatrixStates matrix_states(Arguments& arguments, const Array& states) {
  float* const data = arguments.data<float>(states, "states", {kAny, kAny, kAny, kAny});
  const int64_t heads = states.shape(1), key_size = states.shape(2), value_size = states.shape(3);
  return {data, heads, key_size, value_size};
}

Input grouped_keys(Arguments& arguments, const Array& keys, const char* name, int64_t rows, MatrixStates states) {
  const auto found = arguments.rows<const float>(keys, name, rows);
  require(found.width % states.key_size == 0 && states.heads % (found.width / states.key_size) == 0, name,
          "is not a key for each group of heads");
  return found;
}

Decay decay_of(Arguments& arguments, const Array& rates, const Array& dt_bias, int64_t heads) {
  return {arguments.data<const float>(rates, "rates", {heads}),
          arguments.data<const float>(dt_bias, "dt_bias", {heads})};
}

void causal_conv1d(Kernels& kernels, Array x, Array weight, MaybeArray bias, Activation activation, Array states,
                   Array query_lengths, Array state_reads, Array state_writes, Array y) {
  Arguments arguments;
  const auto output = arguments.rows<float>(y, "y");
  const auto* taps = arguments.data<const float>(weight, "weight", {kAny, output.width});
  const int64_t length = weight.shape(0);
  require(length > 1, "weight", "has no earlier token");
  const Convolution convolution{taps, arguments.data_or_null<float>(bias, "bias", output.width), length, activation};
  float* const earlier = arguments.data<float>(states, "states", {kAny, length - 1, output.width});
  kernels.submit(arguments, y, NYBBLE_ISA::causal_conv1d, arguments.like(x, "x", y), convolution, earlier,
                 arguments.state_slots(query_lengths, state_reads, state_writes, y.shape(0), states.shape(0)), output);
}

void gated_delta_rule(Kernels& kernels, Array queries, Array keys, Array values, Array dt, Array beta, Array rates,
                      Array dt_bias, Array states, Array query_lengths, Array state_reads, Array state_writes,
                      Array y) {
  Arguments arguments;
  const MatrixStates matrices = matrix_states(arguments, states);
  const auto output = arguments.rows<float>(y, "y", kAny, matrices.heads * matrices.value_size);
  const int64_t rows = y.shape(0), heads = matrices.heads;
  const Input key_rows = grouped_keys(arguments, keys, "keys", rows, matrices);
  kernels.submit(arguments, y, NYBBLE_ISA::gated_delta_rule, arguments.like(queries, "queries", keys), key_rows,
                 arguments.like(values, "values", y), arguments.rows<const float>(dt, "dt", rows, heads),
                 arguments.rows<const float>(beta, "beta", rows, heads), decay_of(arguments, rates, dt_bias, heads),
                 matrices, arguments.state_slots(query_lengths, state_reads, state_writes, rows, states.shape(0)),
                 output);
}

void ssm_scan(Kernels& kernels, Array x, Array b, Array c, Array dt, Array rates, Array dt_bias, Array skip,
              std::array<float, 2> dt_limit, Array states, Array query_lengths, Array state_reads, Array state_writes,
              Array y) {
  Arguments arguments;
  const MatrixStates matrices = matrix_states(arguments, states);
  const auto output = arguments.rows<float>(y, "y", kAny, matrices.heads * matrices.value_size);
  const int64_t rows = y.shape(0), heads = matrices.heads;
  const Input b_rows = grouped_keys(arguments, b, "b", rows, matrices);
  kernels.submit(arguments, y, NYBBLE_ISA::ssm_scan, arguments.like(x, "x", y), b_rows, arguments.like(c, "c", b),
                 arguments.rows<const float>(dt, "dt", rows, heads), decay_of(arguments, rates, dt_bias, heads),
                 arguments.data<const float>(skip, "skip", {heads}), dt_limit, matrices,
                 arguments.state_slots(query_lengths, state_reads, state_writes, rows, states.shape(0)), output);
}

}  // namespace checked

void bind_recurrent(nanobind::class_<Kernels>& kernels) {
  using nanobind::arg;
  kernels
      .def("causal_conv1d", &checked::causal_conv1d, arg(), arg(), arg().none(), arg(), arg(), arg(), arg(), arg(),
           arg())
      .def("gated_delta_rule", &checked::gated_delta_rule)
      .def("ssm_scan", &checked::ssm_scan);
}

}  // namespace NYBBLE_ISA
