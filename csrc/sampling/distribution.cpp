// Nothing is sorted but the top k. Each filter is a cut on a logit's gap to the largest, and a pass reads only the
// blocks of the vocabulary whose largest logit is within the cut, which are usually few.

#include "sampling/distribution.h"

#include <cfloat>
#include <functional>

#include "runtime/scratch.h"
#include "simd/vector.h"

namespace NYBBLE_ISA {
namespace {

constexpr int64_t kBlock = 128;
constexpr int32_t kNotFinite = -1, kNoTokenLeft = -2;  // In place of a token.
constexpr int32_t kOneOutput = 2;                      // Of a token's count, whose lowest bit is for the prompt.
// No waiting time is e^25 times another, so a token whose weight is that far below the best cannot win.
constexpr float kHopelessGap = 25;

// A random number in (0, 1) for each token of a block.
void fill_uniforms(uint32_t first_token, const SamplingMetadata& options, float (&uniforms)[kBlock]) {
  const uint32_t low = to_int(options.seed_low), high = to_int(options.seed_high);
  for (uint32_t i = 0; i < kBlock; ++i) {
    uint32_t x = (first_token + i + low) * 0x7FEB352Du;
    x = ((x ^ x >> 16) + high) * 0x21F0AAADu;
    x = (x ^ x >> 15) * 0x735A2D97u;
    uniforms[i] = (static_cast<int32_t>((x ^ x >> 15) & INT32_MAX) + 0.5f) * 0x1.fffffcp-32f;
  }
}

// One row's logits, and the blocks of them that can still hold its token.
class Distribution {
 public:
  Distribution(const float* logits, int64_t size) : logits_(logits), size_(size) {
    blocks_.reserve(divide_up(size, kBlock));
    for (int64_t start = 0; start < size; start += kBlock) {
      Floats largest = splat(-INFINITY);
      bool has_nan = false;
      for_each_vector(start, [&](int64_t, Floats values) {
        largest = max(values, largest);
        has_nan |= !all_at_most(values, splat(INFINITY));
      });
      blocks_.push_back({start, has_nan ? INFINITY : max_of(largest)});
      best_ = std::max(best_, blocks_.back().largest);
    }
  }

  std::optional<int32_t> draw(const SamplingMetadata& options, const Doubt* doubt) {
    if (!std::isfinite(best_)) return best_ > 0 ? kNotFinite : kNoTokenLeft;
    if (!(options.top_k > 1)) return likeliest();
    narrow_to(min_p_cut(options));
    if (options.top_k < size_) narrow_to(std::min(cut_, best_ - top_k(logits_, size_, options.top_k).back().first));
    weigh(options.inverse_temperature);
    const double total = options.top_p < 1 ? mass() : 0, nucleus = options.top_p < 1 ? options.top_p * total : INFINITY;
    const double slack = doubt ? doubt->share * (total - mass_of(doubt->exact_tokens)) : 0;
    // Top-p by rejection, as in FlashInfer: a winner outside the nucleus goes, with every token that is no likelier.
    while (true) {
      const auto winners = race(options, 1);
      if (winners.empty()) return likeliest();  // The options are not numbers.
      const float gap = best_ - logits_[winners[0]];
      if (gap == 0 || nucleus == INFINITY) return winners[0];
      narrow_to(std::nextafter(gap, 0.0f));
      const double likelier = mass();
      if (std::abs(likelier - nucleus) < slack) return std::nullopt;
      if (likelier < nucleus) return winners[0];
    }
  }

  std::vector<int32_t> front_runners(const SamplingMetadata& options, int64_t count) {
    if (!std::isfinite(best_)) return {};
    narrow_to(min_p_cut(options));
    weigh(options.inverse_temperature);
    return race(options, count);
  }

 private:
  struct Block {
    int64_t start;
    float largest;
  };

  // Calls visit(token, logits) for each vector of a block. Past the vocabulary's end, logits are minus infinity.
  template <typename Visit>
  NYBBLE_INLINE void for_each_vector(int64_t start, const Visit& visit) const {
    float padded[kBlock];
    const float* block = logits_ + start;
    if (start + kBlock > size_) {
      std::fill(std::copy(block, logits_ + size_, padded), padded + kBlock, -INFINITY);
      block = padded;
    }
    NYBBLE_UNROLL for (int64_t i = 0; i < kBlock; i += kLanes) visit(start + i, load(block + i));
  }

  void narrow_to(float cut) {
    cut_ = cut;
    const auto is_outside = [&](const Block& block) { return best_ - block.largest > cut; };
    blocks_.erase(std::remove_if(blocks_.begin(), blocks_.end(), is_outside), blocks_.end());
  }

  // A token's weight is its probability over that of the likeliest.
  void weigh(float inverse_temperature) {
    thread_local Scratch<float> scratch;
    float* const weights = weights_ = scratch.reserve(round_up(size_, kBlock));
    const Floats best = splat(best_), factor = splat(inverse_temperature);
    for (const Block& block : blocks_) {
      for_each_vector(block.start, [&](int64_t token, Floats values) {
        store(weights + token, exponential((values - best) * factor));
      });
    }
  }

  int32_t likeliest() {
    narrow_to(0);
    return std::find(logits_ + blocks_[0].start, logits_ + size_, best_) - logits_;
  }

  static float min_p_cut(const SamplingMetadata& options) {
    return options.max_gap > 0 ? std::min(options.max_gap, FLT_MAX) : 0;
  }

  NYBBLE_INLINE Floats weights_within_cut(int64_t token, Floats logits) const {
    return where_at_most(splat(best_) - logits, splat(cut_), load(weights_ + token));
  }

  double mass() const {
    double total = 0;
    for (const Block& block : blocks_) {
      Floats sums = {};
      for_each_vector(block.start, [&](int64_t token, Floats values) { sums += weights_within_cut(token, values); });
      total += sum_of(sums);
    }
    return total;
  }

  double mass_of(const std::vector<int32_t>& tokens) const {
    double total = 0;
    for (const int32_t token : tokens) total += best_ - logits_[token] <= cut_ ? weights_[token] : 0;
    return total;
  }

  // The tokens with the most weight for their waiting time, -log(1 - uniform). That is never less than the uniform
  // itself, so nearly every token is ruled out with no logarithm.
  std::vector<int32_t> race(const SamplingMetadata& options, size_t count) const {
    std::vector<std::pair<float, int32_t>> leading;
    float bar = 0;
    const auto trim = [&] {
      std::nth_element(leading.begin(), leading.begin() + count - 1, leading.end(), std::greater());
      leading.resize(count);
      bar = leading.back().first;
    };
    for (const Block& block : blocks_) {
      if ((best_ - block.largest) * options.inverse_temperature > kHopelessGap) continue;
      float uniforms[kBlock];
      fill_uniforms(block.start, options, uniforms);
      for_each_vector(block.start, [&](int64_t first, Floats values) {
        const float* uniform = uniforms + (first - block.start);
        const Floats weights = weights_within_cut(first, values);
        if (__builtin_expect(all_at_most(weights, splat(bar) * load(uniform)), true)) return;
        float own[kLanes];
        store(own, weights);
        _Pragma("GCC unroll 1") for (int lane = 0; lane < kLanes; ++lane) {
          if (!(own[lane] > bar * uniform[lane])) continue;
          leading.emplace_back(own[lane] / -std::log1p(-uniform[lane]), first + lane);
          if (leading.size() == 2 * count) trim();
        }
      });
    }
    if (leading.size() > count) trim();
    std::vector<int32_t> tokens;
    for (const auto& [speed, token] : leading) tokens.push_back(token);
    return tokens;
  }

  const float* const logits_;
  const int64_t size_;
  std::vector<Block> blocks_;
  float best_ = -INFINITY, cut_ = INFINITY;
  float* weights_ = nullptr;
};

float biased(float logit, float bias) { return (bias == -INFINITY ? 0.0f : logit) + bias; }

float repeated(float logit, int32_t count, const SamplingMetadata& options) {
  if (count <= 0) return logit;
  if (std::isfinite(logit)) {  // It stays finite, however extreme the penalty.
    const float penalty = options.repetition_penalty;
    logit = std::clamp(logit > 0 ? logit / penalty : logit * penalty, -FLT_MAX, FLT_MAX);
  }
  const int32_t outputs = count / kOneOutput;
  return outputs > 0 ? logit - (outputs * options.frequency_penalty + options.presence_penalty) : logit;
}

}  // namespace

Request::Request(const float* metadata, SamplerState state, int32_t slot)
    : options(read<SamplingMetadata>(metadata)),
      size_(state.token_counts.width),
      bias_(state.logit_bias[slot]),
      counts_(state.token_counts[slot]),
      last_token_(state.last_tokens + slot) {}

bool Request::has_penalties() const {
  return options.repetition_penalty != 1 || options.frequency_penalty != 0 || options.presence_penalty != 0;
}

void Request::penalize(float* logits) const {
  if (options.has_bias != 0) std::transform(logits, logits + size_, bias_, logits, biased);
  if (!has_penalties()) return;
  for (int64_t start = 0; start < size_; start += kLanes) {
    if (start + kLanes <= size_ && all_at_most(to_floats(load_ints(counts_ + start)), splat(0.0f))) continue;
    for (int64_t i = start; i < std::min(start + kLanes, size_); ++i)
      logits[i] = repeated(logits[i], counts_[i], options);
  }
}

float Request::penalized(float logit, int32_t token) const {
  if (options.has_bias != 0) logit = biased(logit, bias_[token]);
  return has_penalties() ? repeated(logit, counts_[token], options) : logit;
}

void Request::append(int32_t token) const {
  *last_token_ = std::max(token, 0);
  if (has_penalties()) counts_[*last_token_] += kOneOutput;
}

int32_t draw(const float* logits, int64_t size, const SamplingMetadata& options) {
  return *Distribution(logits, size).draw(options, nullptr);
}

std::optional<int32_t> draw(const float* logits, int64_t size, const SamplingMetadata& options, const Doubt& doubt) {
  return Distribution(logits, size).draw(options, &doubt);
}

std::vector<int32_t> front_runners(const float* logits, int64_t size, const SamplingMetadata& options, int64_t count) {
  return Distribution(logits, size).front_runners(options, count);
}

}  // namespace NYBBLE_ISA
