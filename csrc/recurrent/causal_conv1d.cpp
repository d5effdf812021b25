// The depthwise causal convolution of recurrent layers. Its state is a sequence's last inputs, oldest first.

#include "elementwise/activations.h"
#include "kernels.h"
#include "recurrent/sequences.h"
#include "runtime/scratch.h"

namespace NYBBLE_ISA {
namespace {

constexpr int64_t kStripChannels = 512;  // Their weights and their last few inputs stay in the first-level cache.
constexpr int64_t kPrefetchRows = 2;

// Convolves one sequence's channels [first, first + width).
template <typename Function>
void convolve_strip(Input x, Convolution convolution, const Function& activation, float* states, const int32_t* writes,
                    RecurrentSequence sequence, int64_t first, int64_t width, Output y) {
  const int64_t earlier = convolution.length - 1, channels = x.width;
  const auto state_row = [&](int64_t slot, int64_t tap) { return states + (slot * earlier + tap) * channels + first; };
  static thread_local Scratch<float> state_scratch;
  static thread_local Scratch<const float*> window_scratch;
  float* const copies = state_scratch.reserve(earlier * width);  // An early token may overwrite the slot.
  const float** const window = window_scratch.reserve(convolution.length);
  for (int64_t tap = 0; tap < earlier; ++tap) {
    float* const copy = copies + tap * width;
    if (sequence.read == kNoSlot) {
      std::fill_n(copy, width, 0.0f);
    } else {
      widen(state_row(sequence.read, tap), width, copy);
    }
    window[tap] = copy;
  }

  for (int64_t row = sequence.first_row; row < sequence.end_row; ++row) {
    window[earlier] = x[row] + first;
    const int64_t ahead = std::min(row + kPrefetchRows, sequence.end_row - 1);
    for (int64_t i = 0; i < width; i += kLanes) {
      __builtin_prefetch(x[ahead] + first + i);
      __builtin_prefetch(y[ahead] + first + i, 1);
      const int64_t left = width - i;
      const float* weight = convolution.weight + first + i;
      Floats sums = convolution.bias == nullptr ? Floats{} : load_some(convolution.bias + first + i, left);
      for (int64_t tap = 0; tap <= earlier; ++tap) {
        sums = multiply_add(load_some(window[tap] + i, left), load_some(weight + tap * channels, left), sums);
      }
      store_some(y[row] + first + i, activation(sums), left);
    }
    for (int64_t tap = 0; tap < earlier; ++tap) {
      window[tap] = window[tap + 1];
      if (writes[row] != kNoSlot) widen(window[tap], width, state_row(writes[row], tap));
    }
  }
}

}  // namespace

void causal_conv1d(Pool& pool, int64_t rows, Input x, Convolution convolution, float* states, StateSlots slots,
                   Output y) {
  const auto sequences = list_sequences(rows, slots);
  const int64_t count = sequences.size(), items = divide_up(x.width, kStripChannels) * count;
  const bool is_small = rows * x.width <= kSerialValues / convolution.length;
  with_activation(convolution.activation, [&](const auto& activation) {
    // Sequences are the inner index, so that a prompt among decodes is shared by all threads.
    pool.for_each(items, is_small ? items : 1, [&](int64_t item) {
      const int64_t first = item / count * kStripChannels, width = std::min(kStripChannels, x.width - first);
      convolve_strip(x, convolution, activation, states, slots.writes, sequences[item % count], first, width, y);
    });
  });
}

}  // namespace NYBBLE_ISA
