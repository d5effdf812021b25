// Chooses and weighs each token's experts.

#include "kernels.h"
#include "vector.h"

namespace NYBBLE_ISA {
namespace {

constexpr int64_t kSerialRows = 8;

// These two work in place, on a row that is padded to whole vectors with minus infinity.
void sigmoid(float* row, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) store(row + i, splat(1.0f) / (splat(1.0f) + exponential(-load(row + i))));
}

void softmax(float* row, int64_t count) {
  const Floats largest = splat(*std::max_element(row, row + count));
  Floats sums = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    store(row + i, exponential(load(row + i) - largest));
    sums += load(row + i);
  }
  const Floats total = splat(sum_of(sums));
  for (int64_t i = 0; i < count; i += kLanes) store(row + i, load(row + i) / total);
}

// Puts the experts of all but the best groups last.
void pass_over_groups(float* merits, int64_t count, const Routing& routing) {
  const int64_t size = count / routing.groups;
  std::vector<float> totals(routing.groups);
  for (int64_t group = 0; group < routing.groups; ++group) {
    for (const auto& leader : top_k(merits + group * size, size, routing.group_leaders)) totals[group] += leader.first;
  }
  const auto ranking = top_k(totals.data(), routing.groups, routing.groups);
  for (int64_t rank = routing.chosen_groups; rank < routing.groups; ++rank) {
    std::fill_n(merits + ranking[rank].second * size, size, -INFINITY);
  }
}

void route_row(const float* logits, int64_t count, const Routing& routing, const float* bias, int32_t* chosen,
               float* weights) {
  const int64_t padded = round_up(count, kLanes);
  static thread_local Scratch<float> scratch;
  float* const scores = scratch.reserve(2 * padded);
  float* const merits = scores + padded;
  std::fill(std::copy_n(logits, count, scores), merits, -INFINITY);
  routing.sigmoid ? sigmoid(scores, count) : softmax(scores, count);
  for (int64_t i = 0; i < count; ++i) merits[i] = scores[i] + (bias == nullptr ? 0.0f : bias[i]);
  if (routing.chosen_groups < routing.groups) pass_over_groups(merits, count, routing);

  const auto best = top_k(merits, count, routing.chosen);
  float total = 0;
  for (int64_t i = 0; i < routing.chosen; ++i) {
    chosen[i] = best[i].second;
    total += scores[chosen[i]];
  }
  const bool spoilt = std::any_of(logits, logits + count, [](float logit) { return std::isnan(logit); });
  const float divisor = spoilt ? NAN : routing.normalize ? total + 1e-20f : 1.0f;
  for (int64_t i = 0; i < routing.chosen; ++i) weights[i] = scores[chosen[i]] / divisor * routing.scale;
}

}  // namespace

void route(Pool& pool, int64_t rows, Input logits, Routing routing, const float* bias, Rows<int32_t> chosen,
           Output weights) {
  pool.for_each(rows, kSerialRows,
                [&](int64_t row) { route_row(logits[row], logits.width, routing, bias, chosen[row], weights[row]); });
}

}  // namespace NYBBLE_ISA
