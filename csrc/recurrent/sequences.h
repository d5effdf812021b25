// A step's sequences, as the recurrent kernels see them.
#pragma once

#include <vector>

#include "kernels.h"

namespace NYBBLE_ISA {

struct RecurrentSequence {
  int64_t first_row, end_row;
  int32_t read;  // The slot with the state before its first row, or kNoSlot for zeros.
};

inline std::vector<RecurrentSequence> list_sequences(int64_t rows, StateSlots slots) {
  std::vector<RecurrentSequence> sequences;
  for (int64_t s = 0, row = 0; row < rows; row += slots.query_lengths[s++]) {
    sequences.push_back({row, row + slots.query_lengths[s], slots.reads[s]});
  }
  return sequences;
}

}  // namespace NYBBLE_ISA
