// Gated DeltaNet's delta rule and Mamba-2's selective scan, which are both gated linear attention.
//
// A head's state is a matrix with a row for each dimension of a key, and a column for each dimension of a value:
//
//   state = decay * state + key updateᵀ,  output = stateᵀ query
//
// Mamba-2's update is the value times the time step. The delta rule's is a share of the value's difference from what
// the state recalls for the key, which is stateᵀ key.
//
// Tokens go one by one, since the chunkwise parallel form would make the bits depend on where a chunk ends. Columns are
// independent, so a strip of them stays in the first-level cache while it meets all of a sequence's tokens. One pass
// over it decays it, updates it, reads the output, and recalls for the next token. A pass writes straight to the
// token's slot if it has one, so no state is ever copied.

#include "elementwise/activations.h"
#include "kernels.h"
#include "recurrent/sequences.h"
#include "runtime/scratch.h"

namespace NYBBLE_ISA {
namespace {

// A wide strip reads memory in longer runs, and each of its vectors takes three registers. A narrow one leaves room in
// the first-level cache for the tokens of a prompt to pass through.
constexpr int kStripVectors = kRegisters / 8, kPromptStripVectors = 2;
constexpr int64_t kLeastPromptTokens = 8;
constexpr int kLineFloats = kCacheLine / sizeof(float);
constexpr float kUnitLengthEpsilon = 1e-6f;  // As in backends/recurrent.py.
// A state that only decayed would sink into the denormals, which are many times slower on some processors. So each
// update adds this much, and no decay is much stronger. Unlike flushing to zero, that is the same on every processor.
constexpr float kDenormalGuard = 0x1p-60f;
constexpr float kLeastLogDecay = -40;

// A token's scalars for one head. Queries and keys are not rewritten to unit length: their scales go into these.
struct Gates {
  float decay;
  float value_gain, recall_gain;  // update = value_gain * value + recall_gain * recalled
  float output_gain;
};

Floats time_steps(const float* dt, Decay decay, int64_t head, int64_t count) {
  return softplus(load_some(dt + head, count) + load_some(decay.dt_bias + head, count));
}

Floats decays(Floats steps, Decay decay, int64_t head, int64_t count) {
  return exponential(max(splat(kLeastLogDecay), steps * load_some(decay.rates + head, count)));
}

// Calls visit(head, its decay, its gain), where gates(first head, count) returns a vector of each.
template <typename Compute, typename Visit>
void for_each_head(int64_t heads, const Compute& gates, const Visit& visit) {
  for (int64_t first = 0; first < heads; first += kLanes) {
    const int64_t count = std::min<int64_t>(kLanes, heads - first);
    const Pair found = gates(first, count);
    float decay[kLanes], gain[kLanes];
    store(decay, found.left);
    store(gain, found.right);
    for (int64_t i = 0; i < count; ++i) visit(first + i, decay[i], gain[i]);
  }
}

// One head of one sequence. Each pointer is to the head's part of row 0 or of slot 0.
struct Head {
  Input queries, keys, values;
  Rows<const Gates> gates;
  const float* skip;
  Rows<float> slots;
  const int32_t* writes;
  RecurrentSequence sequence;
  Output y;
};

// kVectors of a head's columns. Unless kIsWhole, it is one vector that the head does not fill.
template <bool kRecalls, int kVectors, bool kIsWhole>
class Strip {
 public:
  // `upcoming` is as many floats as the strip has, which the thread will need next. It may be null.
  static void scan(const Head& head, int64_t column, const float* upcoming) {
    const int64_t size = head.keys.width, width = kIsWhole ? kWidth : head.values.width - column;
    const auto [first_row, end_row, read] = head.sequence;
    const auto in_slot = [&](int32_t slot) { return Output{head.slots[slot] + column, width, head.values.width}; };
    static thread_local Scratch<float> scratch;
    const Output working{scratch.reserve(size * kWidth), width, kWidth};
    float zeros[kWidth] = {};
    Output state = read == kNoSlot ? Output{zeros, width, 0} : in_slot(read);

    Floats recalled[kVectors] = {};
    if constexpr (kRecalls) {
      const float* key = head.keys[first_row];
      for (int64_t i = 0; i < size; ++i) {
        prefetch_share(upcoming);
        NYBBLE_UNROLL for (int v = 0; v < kVectors; ++v) {
          recalled[v] = multiply_add(splat(key[i]), get(state[i], v, width), recalled[v]);
        }
      }
    }

    for (int64_t row = first_row; row < end_row; ++row, upcoming = nullptr) {
      if (row + 2 < end_row) prefetch_token(head, row + 2, column);
      const Gates gates = *head.gates[row];
      const float *query = head.queries[row], *key = head.keys[row], *value = head.values[row] + column;
      const float* next_key = head.keys[std::min(row + 1, end_row - 1)];
      const Output target = head.writes[row] == kNoSlot ? working : in_slot(head.writes[row]);
      Floats update[kVectors], output[kVectors];
      NYBBLE_UNROLL for (int v = 0; v < kVectors; ++v) {
        update[v] = splat(gates.value_gain) * get(value, v, width);
        if constexpr (kRecalls) update[v] = multiply_add(splat(gates.recall_gain), recalled[v], update[v]);
        output[v] = recalled[v] = Floats{};
      }
      for (int64_t i = 0; i < size; ++i) {
        prefetch_share(upcoming);
        const Floats k = splat(key[i]), q = splat(query[i]), next_k = splat(next_key[i]);
        NYBBLE_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Floats added = multiply_add(k, update[v], splat(kDenormalGuard));
          const Floats cells = multiply_add(splat(gates.decay), get(state[i], v, width), added);
          put(target[i], v, width, cells);
          output[v] = multiply_add(q, cells, output[v]);
          if constexpr (kRecalls) recalled[v] = multiply_add(next_k, cells, recalled[v]);
        }
      }
      NYBBLE_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats result = kRecalls ? splat(gates.output_gain) * output[v]
                                       : multiply_add(splat(*head.skip), get(value, v, width), output[v]);
        put(head.y[row] + column, v, width, result);
      }
      state = target;
    }
  }

 private:
  static constexpr int kWidth = kVectors * kLanes;

  static NYBBLE_INLINE Floats get(const float* row, int vector, int64_t width) {
    return kIsWhole ? load(row + vector * kLanes) : load_some(row, width);
  }

  static NYBBLE_INLINE void put(float* row, int vector, int64_t width, Floats values) {
    kIsWhole ? store(row + vector * kLanes, values) : store_some(row, values, width);
  }

  // Memory is read in order and at an even pace, though strips are not: a little at each row of a decode's passes.
  static NYBBLE_INLINE void prefetch_share(const float*& upcoming) {
    constexpr int kShare = kRecalls ? kWidth / 2 : kWidth;
    if (!kIsWhole || upcoming == nullptr) return;
    NYBBLE_UNROLL for (int i = 0; i < kShare; i += kLineFloats) prefetch_far(upcoming + i);
    upcoming += kShare;
  }

  // Tokens lie too far apart for the processor to foresee.
  static NYBBLE_INLINE void prefetch_token(const Head& head, int64_t row, int64_t column) {
    __builtin_prefetch(head.gates[row]);
    for (int64_t i = 0; i < head.keys.width; i += kLineFloats) {
      __builtin_prefetch(head.keys[row] + i);
      __builtin_prefetch(head.queries[row] + i);
    }
    NYBBLE_UNROLL for (int i = 0; i < kWidth; i += kLineFloats) {
      __builtin_prefetch(head.values[row] + column + i);
      __builtin_prefetch(head.y[row] + column + i, 1);
    }
  }
};

// `upcoming` is the state that the thread will read next, or null.
template <bool kRecalls>
void scan_head(const Head& head, const float* upcoming) {
  const int64_t vectors = head.values.width / kLanes;
  if (vectors > 0) {
    const bool is_prompt = head.sequence.end_row - head.sequence.first_row >= kLeastPromptTokens;
    const Tiling strips(vectors, is_prompt ? kPromptStripVectors : kStripVectors);
    for (int64_t strip = 0; strip < strips.tiles; ++strip) {
      const int64_t column = strips.start(strip) * kLanes;
      const float* part = upcoming == nullptr ? nullptr : upcoming + column * head.keys.width;
      with_constant<kStripVectors>(strips.size(strip),
                                   [&](auto size) { Strip<kRecalls, size, true>::scan(head, column, part); });
    }
  }
  if (head.values.width % kLanes != 0) Strip<kRecalls, 1, false>::scan(head, vectors * kLanes, nullptr);
}

// fill_gates(row, gates) writes a token's gates for every head. Only Mamba-2, which does not recall, has `skip`.
template <bool kRecalls, typename FillGates>
void scan(Pool& pool, int64_t rows, Input queries, Input keys, Input values, const FillGates& fill_gates,
          const float* skip, MatrixStates states, StateSlots slots, Output y) {
  const int64_t heads = states.heads, key_size = states.key_size, value_size = states.value_size;
  static thread_local Scratch<Gates> scratch;
  const Rows<Gates> gates{scratch.reserve(rows * heads), heads, heads};
  pool.for_each(rows, kSerialValues / (keys.width + heads), [&](int64_t row) { fill_gates(row, gates[row]); });

  const auto sequences = list_sequences(rows, slots);
  const int64_t count = sequences.size(), items = heads * count, cells = key_size * value_size;
  const int64_t group_heads = heads / (keys.width / key_size);
  const auto part = [](auto whole, int64_t index, int64_t size) {
    return decltype(whole){whole.data + index * size, size, whole.stride};
  };
  const Rows<float> all_slots{states.data, heads * cells, heads * cells};
  const auto state_of = [&](int64_t item) {
    const int32_t read = item < items ? sequences[item % count].read : kNoSlot;
    return read == kNoSlot ? nullptr : part(all_slots, item / count, cells)[read];
  };
  // Sequences are the inner index, so that a prompt among decodes is shared by all threads.
  pool.for_each(items, rows <= kSerialValues / (heads * cells) ? items : 1, [&](int64_t item) {
    const int64_t head = item / count, group = head / group_heads;
    scan_head<kRecalls>({part(queries, group, key_size),
                         part(keys, group, key_size),
                         part(values, head, value_size),
                         {gates.data + head, 1, heads},
                         kRecalls ? nullptr : skip + head,
                         part(all_slots, head, cells),
                         slots.writes,
                         sequences[item % count],
                         part(y, head, value_size)},
                        state_of(item + 1));
  });
}

}  // namespace

void gated_delta_rule(Pool& pool, int64_t rows, Input queries, Input keys, Input values, Input dt, Input beta,
                      Decay decay, MatrixStates states, StateSlots slots, Output y) {
  const int64_t size = states.key_size, group_heads = states.heads / (keys.width / size);
  const auto fill_gates = [&](int64_t row, Gates* gates) {
    const auto decay_and_beta = [&](int64_t head, int64_t count) {
      const Floats steps = time_steps(dt[row], decay, head, count);
      return Pair{decays(steps, decay, head, count), sigmoid(load_some(beta[row] + head, count))};
    };
    float key_scale = 0, query_scale = 0;
    for_each_head(states.heads, decay_and_beta, [&](int64_t head, float kept, float share) {
      if (head % group_heads == 0) {
        const int64_t start = head / group_heads * size;
        key_scale = 1 / std::sqrt(sum_of_squares(keys[row] + start, size) + kUnitLengthEpsilon);
        query_scale = 1 / std::sqrt((sum_of_squares(queries[row] + start, size) + kUnitLengthEpsilon) * size);
      }
      gates[head] = {kept, share * key_scale, -share * key_scale * key_scale * kept, query_scale};
    });
  };
  scan<true>(pool, rows, queries, keys, values, fill_gates, nullptr, states, slots, y);
}

void ssm_scan(Pool& pool, int64_t rows, Input x, Input b, Input c, Input dt, Decay decay, const float* skip,
              std::array<float, 2> dt_limit, MatrixStates states, StateSlots slots, Output y) {
  const auto fill_gates = [&](int64_t row, Gates* gates) {
    const auto decay_and_step = [&](int64_t head, int64_t count) {
      const Floats steps = time_steps(dt[row], decay, head, count);
      const Floats limited = min(splat(dt_limit[1]), max(splat(dt_limit[0]), steps));
      return Pair{decays(limited, decay, head, count), limited};
    };
    for_each_head(states.heads, decay_and_step,
                  [&](int64_t head, float kept, float step) { gates[head] = {kept, step, 0, 1}; });
  };
  scan<false>(pool, rows, c, b, x, fill_gates, skip, states, slots, y);
}

}  // namespace NYBBLE_ISA
