// Checks the contents of arrays that say where a kernel is to read or write. Each throws std::out_of_range.
#pragma once

#include "kernels.h"

namespace NYBBLE_ISA {

// Sound indices are in [low, high).
struct Bounds {
  const char* what;
  int64_t low, high;
};

void check_indices(const int32_t* indices, int64_t count, Bounds bounds);
void check_sequences(int64_t rows, Sequences sequences, int64_t num_kv_blocks, int64_t block_size);
void check_state_slots(int64_t rows, StateSlots slots, int64_t count);
void check_segments(int64_t rows, Segments segments);

}  // namespace NYBBLE_ISA
