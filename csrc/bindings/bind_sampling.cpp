// Checks the arguments of the sampling kernels.

#include "bindings/bindings.h"

namespace NYBBLE_ISA {
namespace checked {

// What `sample` and `sample_by_shortlist` both take.
struct SamplingArguments {
  SamplingArguments(Arguments& arguments, const Array& all_logits, const Array& slot_indices, const Array& options,
                    const Array& token_counts, const Array& logit_bias, const Array& last_tokens) {
    logits = arguments.rows<float>(all_logits, "logits");
    state.token_counts = arguments.rows<int32_t>(token_counts, "token_counts", kAny, logits.width);
    const int64_t rows = all_logits.shape(0), capacity = token_counts.shape(0);
    state.logit_bias = arguments.rows<const float>(logit_bias, "logit_bias", capacity, logits.width);
    state.last_tokens = arguments.data<int32_t>(last_tokens, "last_tokens", {capacity});
    slots = arguments.index_a_row(slot_indices, "slots", rows, {"slot", 0, capacity});
    metadata = arguments.rows<const float>(options, "metadata", rows, sizeof(SamplingMetadata) / sizeof(float));
  }

  Output logits;
  const int32_t* slots;
  Input metadata;
  SamplerState state;
};

void sample(Kernels& kernels, Array logits, Array slots, Array metadata, Array token_counts, Array logit_bias,
            Array last_tokens, Array tokens) {
  Arguments arguments;
  const SamplingArguments given(arguments, logits, slots, metadata, token_counts, logit_bias, last_tokens);
  kernels.submit(arguments, logits, NYBBLE_ISA::sample, given.logits, given.slots, given.metadata, given.state,
                 arguments.data<int32_t>(tokens, "tokens", {static_cast<int64_t>(logits.shape(0))}));
}

void sample_by_shortlist(Kernels& kernels, Array logits, Array slots, Array metadata, Array token_counts,
                         Array logit_bias, Array last_tokens, Array hidden, HeadWeight weight, float cap,
                         Array tokens) {
  Arguments arguments;
  const SamplingArguments given(arguments, logits, slots, metadata, token_counts, logit_bias, last_tokens);
  const int64_t rows = logits.shape(0);
  const auto input = arguments.rows<const float>(hidden, "hidden", rows);
  if (cap != 0) require_positive(cap, "cap");
  kernels.submit(arguments, logits, NYBBLE_ISA::sample_by_shortlist, given.logits, given.slots, given.metadata,
                 given.state, input, arguments.head(weight, input.width, given.logits.width), cap,
                 arguments.data<int32_t>(tokens, "tokens", {rows}));
}

void apply_token_bitmask(Kernels& kernels, Array logits, Array indices, Array bitmask) {
  Arguments arguments;
  const auto values = arguments.rows<float>(logits, "logits");
  const auto bits = arguments.rows<const uint8_t>(bitmask, "bitmask", kAny, (values.width + 7) / 8);
  const Bounds bounds{"row", 0, static_cast<int64_t>(logits.shape(0))};
  kernels.submit(arguments, bitmask, NYBBLE_ISA::apply_token_bitmask, values,
                 arguments.index_a_row(indices, "indices", bitmask.shape(0), bounds), bits);
}

void top_k(Kernels& kernels, Array logits, Array values, Array indices) {
  Arguments arguments;
  const auto from = arguments.rows<const float>(logits, "logits");
  const auto best = arguments.rows<float>(values, "values", logits.shape(0));
  const auto where = arguments.rows<int32_t>(indices, "indices", logits.shape(0), best.width);
  require(best.width <= from.width, "values", "outnumber the logits");
  kernels.submit(arguments, logits, top_k_of_rows, from, best, where);
}

}  // namespace checked

void bind_sampling(nanobind::module_&, nanobind::class_<Kernels>& kernels) {
  kernels.def("sample", &checked::sample)
      .def("sample_by_shortlist", &checked::sample_by_shortlist)
      .def("apply_token_bitmask", &checked::apply_token_bitmask)
      .def("top_k", &checked::top_k);
}

}  // namespace NYBBLE_ISA
