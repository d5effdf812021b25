// The best few of a vocabulary's logits, without sorting them all.

#include "kernels.h"
#include "vector.h"

namespace NYBBLE_ISA {

std::vector<std::pair<float, int32_t>> top_k(const float* values, int64_t count, int64_t k) {
  const auto better = [](const auto& a, const auto& b) {
    return a.first != b.first ? a.first > b.first : a.second < b.second;
  };
  std::vector<std::pair<float, int32_t>> kept;
  const auto keep = [&](int64_t i) { kept.emplace_back(std::isnan(values[i]) ? INFINITY : values[i], i); };
  const auto trim = [&] {
    std::nth_element(kept.begin(), kept.begin() + k - 1, kept.end(), better);
    kept.resize(k);
    return kept.back().first;
  };

  for (int64_t i = 0; i < k; ++i) keep(i);
  // The bar is the k-th best so far. It soon rises so high that nearly every vector is passed over whole.
  float bar = trim();
  for (int64_t start = k; start < count; start += kLanes) {
    if (start + kLanes <= count && all_at_most(load(values + start), splat(bar))) continue;
    for (int64_t i = start; i < std::min(start + kLanes, count); ++i) {
      if (!(values[i] <= bar)) keep(i);
    }
    if (static_cast<int64_t>(kept.size()) >= 2 * k) bar = trim();
  }
  trim();
  std::sort(kept.begin(), kept.end(), better);
  return kept;
}

}  // namespace NYBBLE_ISA
