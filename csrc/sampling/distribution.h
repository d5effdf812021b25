// One row of logits as a distribution: its penalties, its filters, and the draw. backends/sampling.py defines them.
#pragma once

#include <optional>
#include <vector>

#include "kernels.h"

namespace NYBBLE_ISA {

// One request's options, and its rows of the sampler's state.
class Request {
 public:
  Request(const float* metadata, SamplerState state, int32_t slot);

  // Applies the bias and the penalties to a row of logits, or to one token's.
  void penalize(float* logits) const;
  float penalized(float logit, int32_t token) const;
  // Notes the token that was sampled, or the fault that stands in its place.
  void append(int32_t token) const;

  SamplingMetadata options;

 private:
  bool has_penalties() const;

  int64_t size_;
  const float* bias_;
  int32_t *counts_, *last_token_;
};

// The token that penalized logits give, or a negative number for a fault.
int32_t draw(const float* logits, int64_t size, const SamplingMetadata& options);

// Of logits that are mostly estimates: the probability of the other tokens together may be out by this share of it.
struct Doubt {
  const std::vector<int32_t>& exact_tokens;
  double share;
};

// The same draw, or none if that doubt reaches to whether a token that leads the race is in top-p's nucleus.
std::optional<int32_t> draw(const float* logits, int64_t size, const SamplingMetadata& options, const Doubt& doubt);

// The tokens that lead that draw's race before top-k and top-p, in no order. There are at most `count`.
std::vector<int32_t> front_runners(const float* logits, int64_t size, const SamplingMetadata& options, int64_t count);

}  // namespace NYBBLE_ISA
