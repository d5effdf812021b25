// The kernels as Python sees them. A call checks its arguments, and then either runs or is recorded on a tape.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>

#include <functional>

#include "arguments.h"

namespace NYBBLE_ISA {

void check_indices(const char* what, const int32_t* indices, int64_t count, int64_t low, int64_t high) {
  for (int64_t i = 0; i < count; ++i) {
    if (indices[i] < low || indices[i] >= high) {
      throw std::out_of_range(std::string(what) + " " + std::to_string(indices[i]) + " is out of range");
    }
  }
}

namespace {

using Call = std::function<void(Pool& pool, int64_t rows)>;
using MaybeArray = std::optional<Array>;

int64_t panel_count(int64_t outputs) { return (outputs + panel_width() - 1) / panel_width(); }

// Calls that were recorded with `capacity` rows, and can be replayed on fewer. The tape holds bare addresses, so
// whoever records it keeps the arrays alive.
struct Tape {
  int64_t capacity;
  std::vector<Call> calls;
};

class Kernels {
 public:
  explicit Kernels(int threads) : pool_(threads) {}

  void start_tape(int64_t capacity) { tape_ = Tape{capacity, {}}; }
  Tape finish_tape() { return std::exchange(tape_, std::nullopt).value(); }

  void replay(const Tape& tape, int64_t rows) {
    require(rows > 0 && rows <= tape.capacity, "rows", "does not fit the tape");
    run([&] {
      for (const Call& call : tape.calls) call(pool_, rows);
    });
  }

  void pack_integers(IntegerShape shape, Array codes, Array scales, Array zeros, Array packed) {
    const auto* from = data_of<const uint8_t>(codes, "codes", {shape.groups * shape.group_size, shape.outputs});
    const auto* factors = data_of<const float>(scales, "scales", {shape.groups, shape.outputs});
    const auto* offsets = data_of<const uint8_t>(zeros, "zeros", {shape.groups, shape.outputs});
    auto* to = data_of<uint8_t>(packed, "packed", {packed_bytes(shape)});
    run([&] { NYBBLE_ISA::pack_integers(pool_, shape, from, factors, offsets, to); });
  }

  void integer_matmul(Array x, IntegerShape shape, Array packed, MaybeArray order, MaybeArray bias, bool exact,
                      Array y) {
    const int64_t codes = shape.groups * shape.group_size;
    const IntegerWeight weight{shape, data_of<const uint8_t>(packed, "packed", {packed_bytes(shape)}),
                               data_or_null<int32_t>(order, "order", codes)};
    const auto input = rows_of<const float>(x, "x", kAny, order ? kAny : codes);
    if (order) check_indices("input", weight.order, codes, -1, input.width);
    submit(x, NYBBLE_ISA::integer_matmul, input, weight, data_or_null<float>(bias, "bias", shape.outputs), exact,
           rows_of<float>(y, "y", x.shape(0), shape.outputs));
  }

  void pack_floats(Array weight, Array packed) {
    const Table table = table_of(weight, "weight");
    check_layout(packed, "packed", {panel_count(table.rows), table.width, panel_width()}, 0);
    require(packed.dtype() == weight.dtype(), "packed", "differs from the weight in type");
    run([&] { NYBBLE_ISA::pack_floats(pool_, table, packed.data()); });
  }

  void float_matmul(Array x, Array packed, MaybeArray bias, Array y) {
    const auto output = rows_of<float>(y, "y");
    check_layout(packed, "packed", {panel_count(output.width), kAny, panel_width()}, 0);
    submit(y, NYBBLE_ISA::float_matmul, rows_of<const float>(x, "x", y.shape(0), packed.shape(1)), packed.data(),
           element_of(packed, "packed"), data_or_null<float>(bias, "bias", output.width), output);
  }

  void table_matmul(Array x, Array weight, MaybeArray chosen, MaybeArray bias, Array y) {
    const Table table = table_of(weight, "weight");
    const auto input = rows_of<const float>(x, "x", kAny, table.width);
    const auto output = rows_of<float>(y, "y", x.shape(0), chosen ? kAny : table.rows);
    submit(x, NYBBLE_ISA::table_matmul, input, table, data_or_null<int32_t>(chosen, "chosen", output.width),
           data_or_null<float>(bias, "bias", output.width), output);
  }

  void embed(Array token_ids, Array weight, Array y) {
    const Table table = table_of(weight, "weight");
    const auto output = rows_of<float>(y, "y", kAny, table.width);
    submit(y, NYBBLE_ISA::embed, column(token_ids, "token_ids", y), table, output);
  }

  void add(Array a, Array b, Array y) {
    const auto output = rows_of<float>(y, "y");
    submit(y, NYBBLE_ISA::add, like(a, "a", y), like(b, "b", y), output);
  }

  void rms_norm(Array x, Array weight, float epsilon, Array y) {
    const auto output = rows_of<float>(y, "y");
    const auto* factors = data_of<const float>(weight, "weight", {kAny});
    require(output.width % weight.size() == 0, "weight", "does not divide a row");
    submit(y, NYBBLE_ISA::rms_norm, like(x, "x", y), factors, weight.size(), epsilon, output);
  }

  void layer_norm(Array x, Array weight, Array bias, float epsilon, Array y) {
    const auto output = rows_of<float>(y, "y");
    submit(y, NYBBLE_ISA::layer_norm, like(x, "x", y), data_of<const float>(weight, "weight", {output.width}),
           data_of<const float>(bias, "bias", {output.width}), epsilon, output);
  }

  void activate(Array x, Activation activation, Array y) {
    const auto output = rows_of<float>(y, "y");
    submit(y, NYBBLE_ISA::activate, like(x, "x", y), activation, output);
  }

  void gated_silu(Array gate, Array up, Array y) {
    const auto output = rows_of<float>(y, "y");
    submit(y, NYBBLE_ISA::gated_silu, like(gate, "gate", y), like(up, "up", y), output);
  }

  void compute_rotation(Array positions, Array axes, Array frequencies, float scale, Array y) {
    const auto* rates = data_of<const float>(frequencies, "frequencies", {kAny});
    const auto output = rows_of<float>(y, "y", kAny, 2 * frequencies.size());
    submit(y, NYBBLE_ISA::compute_rotation, rows_of<const int32_t>(positions, "positions", y.shape(0)),
           data_of<const int32_t>(axes, "axes", {output.width / 2}), rates, scale, output);
  }

  void rotate_and_cache(Array queries, Array keys, Array values, Array rotation, Array slots, Array cached_keys,
                        Array cached_values, Array y) {
    const Cache cache = cache_of(cached_keys, cached_values);
    const auto output = query_heads(y, cache);
    const int64_t rows = y.shape(0), width = cache.heads * cache.head_size;
    require(cache.head_size % 2 == 0, "the head size", "is odd");
    submit(y, NYBBLE_ISA::rotate_and_cache, like(queries, "queries", y),
           rows_of<const float>(keys, "keys", rows, width), rows_of<const float>(values, "values", rows, width),
           rows_of<const float>(rotation, "rotation", rows, cache.head_size), column(slots, "slots", y), cache, output);
  }

  void paged_attention(Array queries, Array cached_keys, Array cached_values, Array query_lengths,
                       Array context_lengths, Array block_tables, float scale, std::optional<int64_t> window, Array y) {
    const Cache cache = cache_of(cached_keys, cached_values);
    const auto output = query_heads(y, cache);
    const auto tables = rows_of<const int32_t>(block_tables, "block_tables");
    const Sequences sequences{column(query_lengths, "query_lengths", block_tables),
                              column(context_lengths, "context_lengths", block_tables), tables,
                              static_cast<int64_t>(block_tables.shape(0))};
    require(!window || *window > 0, "window", "is not positive");
    submit(y, NYBBLE_ISA::paged_attention, like(queries, "queries", y), cache, sequences, scale,
           window.value_or(INT32_MAX), output);
  }

  void segment_attention(Array queries, Array keys, Array values, MaybeArray rotation, Array lengths, int64_t head_size,
                         Array y) {
    const auto output = rows_of<float>(y, "y");
    require(head_size > 0 && output.width % head_size == 0, "head_size", "does not divide a row");
    require(!rotation || head_size % 2 == 0, "head_size", "is odd");
    std::optional<Input> turns;
    if (rotation) turns = rows_of<const float>(*rotation, "rotation", y.shape(0), head_size);
    const Segments segments{data_of<const int32_t>(lengths, "lengths", {kAny}), static_cast<int64_t>(lengths.size())};
    submit(y, NYBBLE_ISA::segment_attention, like(queries, "queries", y), like(keys, "keys", y),
           like(values, "values", y), turns, segments, head_size, output);
  }

  void top_k(Array logits, Array values, Array indices) {
    const auto* from = data_of<const float>(logits, "logits", {kAny});
    auto* best = data_of<float>(values, "values", {kAny});
    auto* where = data_of<int32_t>(indices, "indices", {static_cast<int64_t>(values.size())});
    require(values.size() <= logits.size(), "values", "outnumber the logits");
    for (const auto& [value, index] : NYBBLE_ISA::top_k(from, logits.size(), values.size())) {
      *best++ = value;
      *where++ = index;
    }
  }

 private:
  // These three take an array that `rows_of` has already checked as their model.
  static Input like(const Array& array, const char* name, const Array& model) {
    return rows_of<const float>(array, name, model.shape(0), model.shape(1));
  }

  static const int32_t* column(const Array& array, const char* name, const Array& model) {
    return data_of<const int32_t>(array, name, {static_cast<int64_t>(model.shape(0))});
  }

  template <typename Kernel, typename... Arguments>
  void submit(const Array& model, Kernel kernel, Arguments... arguments) {
    const int64_t rows = model.shape(0);
    const Call call = [=](Pool& pool, int64_t live_rows) { kernel(pool, live_rows, arguments...); };
    if (!tape_) return run([&] { call(pool_, rows); });
    require(rows == tape_->capacity, "a recorded call", "does not have one row a token");
    tape_->calls.push_back(call);
  }

  static Output query_heads(const Array& y, const Cache& cache) {
    const auto output = rows_of<float>(y, "y");
    require(output.width % (cache.heads * cache.head_size) == 0, "y", "is not whole groups of heads");
    return output;
  }

  template <typename Work>
  void run(const Work& work) {
    const nanobind::gil_scoped_release release;
    const std::lock_guard lock(mutex_);  // The pool takes one job at a time.
    work();
  }

  Pool pool_;
  std::mutex mutex_;
  std::optional<Tape> tape_;
};

}  // namespace
}  // namespace NYBBLE_ISA

// The indirection expands NYBBLE_MODULE before NB_MODULE pastes it into names.
#define NYBBLE_DEFINE_MODULE(name, variable) NB_MODULE(name, variable)

NYBBLE_DEFINE_MODULE(NYBBLE_MODULE, module) {
  using namespace NYBBLE_ISA;
  using nanobind::arg;
  module.attr("PANEL") = panel_width();
  nanobind::enum_<Activation>(module, "Activation")
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("quick_gelu", Activation::kQuickGelu)
      .value("silu", Activation::kSilu);
  nanobind::class_<Tape>(module, "Tape");
  nanobind::class_<IntegerShape>(module, "IntegerShape")
      .def(nanobind::new_(&integer_shape))
      .def_prop_ro("packed_bytes", &packed_bytes);
  nanobind::class_<Kernels>(module, "Kernels")
      .def(nanobind::init<int>())
      .def("start_tape", &Kernels::start_tape)
      .def("finish_tape", &Kernels::finish_tape)
      .def("replay", &Kernels::replay)
      .def("pack_integers", &Kernels::pack_integers)
      .def("integer_matmul", &Kernels::integer_matmul, arg(), arg(), arg(), arg().none(), arg().none(), arg(), arg())
      .def("pack_floats", &Kernels::pack_floats)
      .def("float_matmul", &Kernels::float_matmul, arg(), arg(), arg().none(), arg())
      .def("table_matmul", &Kernels::table_matmul, arg(), arg(), arg().none(), arg().none(), arg())
      .def("embed", &Kernels::embed)
      .def("add", &Kernels::add)
      .def("rms_norm", &Kernels::rms_norm)
      .def("layer_norm", &Kernels::layer_norm)
      .def("activate", &Kernels::activate)
      .def("gated_silu", &Kernels::gated_silu)
      .def("compute_rotation", &Kernels::compute_rotation)
      .def("rotate_and_cache", &Kernels::rotate_and_cache)
      .def("paged_attention", &Kernels::paged_attention, arg(), arg(), arg(), arg(), arg(), arg(), arg(), arg().none(),
           arg())
      .def("segment_attention", &Kernels::segment_attention, arg(), arg(), arg(), arg().none(), arg(), arg(), arg())
      .def("top_k", &Kernels::top_k);
}
