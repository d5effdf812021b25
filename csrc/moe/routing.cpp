// Top-k routing for a mixture of experts, with DeepSeek's group limit: chooses and weights each token's experts.

#include "kernels.h"
#include "runtime/scratch.h"
#include "simd/vector.h"

namespace NYBBLE_ISA {
namespace {

constexpr int64_t kSerialRows = 8;
constexpr float kPassedOver = -3e38f;  // Above minus infinity, which marks the experts that are already taken.

// These three work in place, on a row that is padded to whole vectors with minus infinity.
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

// For a few of a few, this is several times as fast as top_k.
int32_t take_best(float* row, int64_t count) {
  Floats largest = load(row);
  for (int64_t i = kLanes; i < count; i += kLanes) largest = max(largest, load(row + i));
  float* const best = std::find(row, row + count, max_of(largest));
  *best = -INFINITY;
  return best - row;
}

// Puts the experts of all but the best groups last.
void pass_over_groups(float* merits, int64_t count, const Routing& routing) {
  const int64_t size = count / routing.groups;
  std::vector<float> totals(routing.groups);
  for (int64_t group = 0; group < routing.groups; ++group) {
    for (const auto& leader : top_k(merits + group * size, size, routing.scores_per_group))
      totals[group] += leader.first;
  }
  const auto ranking = top_k(totals.data(), routing.groups, routing.groups);
  for (int64_t rank = routing.topk_groups; rank < routing.groups; ++rank) {
    std::fill_n(merits + ranking[rank].second * size, size, kPassedOver);
  }
}

void route_row(const float* logits, int64_t count, const Routing& routing, const float* bias, const float* scales,
               int32_t* chosen, float* weights) {
  const int64_t padded = round_up(count, kLanes);
  static thread_local Scratch<float> scratch;
  const auto [scores, merits] = scratch.reserve_parts({padded, padded});
  std::fill(std::copy_n(logits, count, scores), scores + padded, -INFINITY);
  std::fill(merits + count, merits + padded, -INFINITY);
  routing.sigmoid ? sigmoid(scores, count) : softmax(scores, count);
  for (int64_t i = 0; i < count; ++i) {
    const float merit = scores[i] + (bias == nullptr ? 0.0f : bias[i]);
    merits[i] = std::isnan(merit) ? INFINITY : std::max(merit, kPassedOver);
  }
  if (routing.topk_groups < routing.groups) pass_over_groups(merits, count, routing);

  float total = 0;
  for (int64_t i = 0; i < routing.top_k; ++i) {
    chosen[i] = take_best(merits, count);
    total += scores[chosen[i]];
  }
  const bool spoilt = std::any_of(logits, logits + count, [](float logit) { return std::isnan(logit); });
  const float divisor = spoilt ? NAN : routing.normalize ? total + 1e-20f : 1.0f;
  for (int64_t i = 0; i < routing.top_k; ++i) {
    weights[i] = scores[chosen[i]] / divisor * (scales == nullptr ? 1.0f : scales[chosen[i]]) * routing.scale;
  }
}

}  // namespace

void route(Pool& pool, int64_t rows, Input logits, Routing routing, const float* bias, const float* scales,
           Rows<int32_t> chosen, Output weights) {
  pool.for_each(rows, kSerialRows, [&](int64_t row) {
    route_row(logits[row], logits.width, routing, bias, scales, chosen[row], weights[row]);
  });
}

}  // namespace NYBBLE_ISA
