// Sampling from a 4-bit copy of the LM head, with the token that the whole head would give.
//
// The copy's estimates pick a shortlist of tokens, which the head rescores. The errors seen among those set a margin.
// The draw is then made twice: as if no other token existed, and as if every other one were that margin better than
// its estimate. If both give one token, it stands. If not, the shortlist grows, and in the end the whole head is read.

#include <functional>

#include "kernels.h"
#include "runtime/scratch.h"
#include "sampling/distribution.h"
#include "simd/vector.h"

namespace NYBBLE_ISA {
namespace {

constexpr float kMarginInDeviations = 5;
// In a sum of probabilities, errors mostly cancel. On SmolLM2, what is left is seldom over 0.25 deviations.
constexpr float kDoubtOfTotals = 0.5;
constexpr int kRounds = 4, kGrowth = 4;
// Past this, a draw is decided more by its noise than by the tokens' ranks.
constexpr int64_t kLargestListedTopK = 128;

class Shortlist {
 public:
  Shortlist(const Request& request, float* estimates, int64_t size)
      : request(request), estimates_(estimates), size_(size) {}

  bool is_affordable() const { return growth_ == 1 || growth_ * first_length() <= size_ / 8; }

  // Lists the best tokens by their estimates. Those that are forbidden stay out.
  void choose() {
    if (growth_ == 1) request.penalize(estimates_);
    const int64_t length = std::min(growth_ * first_length(), size_);
    tokens = has_top_k() ? std::vector<int32_t>() : front_runners(estimates_, size_, request.options, length);
    for (const auto& [estimate, token] : top_k(estimates_, size_, length)) {
      if (estimate != -INFINITY) tokens.push_back(token);
    }
    std::sort(tokens.begin(), tokens.end());
    tokens.erase(std::unique(tokens.begin(), tokens.end()), tokens.end());
    logits.resize(tokens.size());
    growth_ *= kGrowth;
  }

  // The token, if the listed ones' true `logits` settle it.
  std::optional<int32_t> draw_if_sure() {
    double squares = 0;
    for (size_t i = 0; i < tokens.size(); ++i) {
      logits[i] = request.penalized(logits[i], tokens[i]);
      squares += std::pow(double{logits[i]} - estimates_[tokens[i]], 2);
    }
    const float deviation = std::sqrt(static_cast<float>(squares / std::max<size_t>(1, tokens.size())));
    static thread_local Scratch<float> scratch;
    float* const all = scratch.reserve(size_);
    const auto with_others_raised = [&](float by) {
      by == -INFINITY ? std::fill_n(all, size_, by) : std::copy_n(estimates_, size_, all);
      for (size_t i = 0; i < tokens.size(); ++i) all[tokens[i]] = by == -INFINITY ? logits[i] : logits[i] - by;
      return all;
    };
    // Without a short top-k, the edge of the nucleus depends on the other tokens' total, so their estimates stand in.
    const SamplingMetadata& options = request.options;
    const Doubt doubt{tokens, kDoubtOfTotals * deviation * options.inverse_temperature};
    const auto token = options.top_p < 1 && !has_top_k() ? draw(with_others_raised(0), size_, options, doubt)
                                                         : draw(with_others_raised(-INFINITY), size_, options);
    const bool is_sure = token && std::binary_search(tokens.begin(), tokens.end(), *token) &&
                         draw(with_others_raised(kMarginInDeviations * deviation), size_, options) == token;
    return is_sure ? token : std::nullopt;
  }

  int32_t draw_from_whole_head(float* all) const {
    for (int64_t i = 0; i < size_; ++i) all[i] = estimates_[i] == -INFINITY ? -INFINITY : all[i];
    request.penalize(all);
    return draw(all, size_, request.options);
  }

  Request request;
  std::vector<int32_t> tokens;  // In rising order.
  std::vector<float> logits;

 private:
  bool has_top_k() const { return request.options.top_k >= 1 && request.options.top_k <= kLargestListedTopK; }
  int64_t first_length() const { return has_top_k() ? 32 + 8 * static_cast<int64_t>(request.options.top_k) : 64; }

  float* estimates_;
  int64_t size_, growth_ = 1;
};

// The true logits of all tokens, or with `chosen`, of some in one row. Both ways give the same bits.
void score(Pool& pool, int64_t rows, Input hidden, const Head& head, const int32_t* chosen, float cap, Output logits) {
  if (logits.width == 0) return;
  if (const auto* table = std::get_if<Table>(&head)) {
    table_matmul(pool, rows, hidden, *table, chosen, nullptr, logits);
  } else if (chosen != nullptr) {
    linear_chosen(pool, hidden[0], std::get<PackedWeight>(head), chosen, logits);
  } else {
    linear(pool, rows, hidden, std::get<PackedWeight>(head), logits);
  }
  if (cap > 0) soft_cap(pool, rows, {logits.data, logits.width, logits.stride}, cap, logits);
}

}  // namespace

void sample_by_shortlist(Pool& pool, int64_t rows, Output estimates, const int32_t* slots, Input metadata,
                         SamplerState state, Input hidden, const Head& head, float cap, int32_t* tokens) {
  const int64_t size = estimates.width;
  std::vector<Shortlist> lists;
  for (int64_t row = 0; row < rows; ++row)
    lists.emplace_back(Request(metadata[row], state, slots[row]), estimates[row], size);
  std::vector<std::optional<int32_t>> drawn(rows);
  const auto undecided = [&](const auto& condition) {
    std::vector<int64_t> found;
    for (int64_t row = 0; row < rows; ++row) {
      if (!drawn[row] && condition(lists[row])) found.push_back(row);
    }
    return found;
  };

  for (int round = 0; round < kRounds; ++round) {
    const auto open = undecided(std::mem_fn(&Shortlist::is_affordable));
    pool.for_each(open.size(), 1, [&](int64_t i) { lists[open[i]].choose(); });
    for (const int64_t row : open) {
      const int64_t count = lists[row].tokens.size();
      score(pool, 1, hidden.from(row), head, lists[row].tokens.data(), cap, {lists[row].logits.data(), count, count});
    }
    pool.for_each(open.size(), 1, [&](int64_t i) { drawn[open[i]] = lists[open[i]].draw_if_sure(); });
  }

  if (const auto open = undecided([](const Shortlist&) { return true; }); !open.empty()) {
    static thread_local Scratch<float> scratch;
    const int64_t count = open.size(), stride = size + hidden.width;
    float* const room = scratch.reserve(count * stride);
    const Output logits{room, size, stride};
    for (int64_t i = 0; i < count; ++i) std::copy_n(hidden[open[i]], hidden.width, logits[i] + size);
    score(pool, count, {room + size, hidden.width, stride}, head, nullptr, cap, logits);
    pool.for_each(count, 1, [&](int64_t i) { drawn[open[i]] = lists[open[i]].draw_from_whole_head(logits[i]); });
  }
  for (int64_t row = 0; row < rows; ++row) lists[row].request.append(tokens[row] = *drawn[row]);
}

}  // namespace NYBBLE_ISA
