#include "bindings/indices.h"

#include <stdexcept>
#include <string>

#include "simd/vector.h"

namespace NYBBLE_ISA {

void check_indices(const int32_t* indices, int64_t count, Bounds bounds) {
  for (int64_t i = 0; i < count; ++i) {
    if (indices[i] < bounds.low || indices[i] >= bounds.high) {
      throw std::out_of_range(std::string(bounds.what) + " " + std::to_string(indices[i]) + " is out of range");
    }
  }
}

void check_sequences(int64_t rows, Sequences sequences, int64_t num_kv_blocks, int64_t block_size) {
  for (int64_t s = 0, row = 0; row < rows; row += sequences.query_lengths[s++]) {
    if (s == sequences.capacity) throw std::out_of_range("the query lengths add up to less than the rows");
    const int64_t tokens = sequences.query_lengths[s], context = sequences.context_lengths[s];
    const int64_t blocks = divide_up(context, block_size);
    if (tokens < 1 || tokens > std::min(context, rows - row) || blocks > sequences.block_tables.width) {
      throw std::out_of_range("a sequence's lengths do not fit the rows or its block table");
    }
    check_indices(sequences.block_tables[s], blocks, {"cache block", 0, num_kv_blocks});
  }
}

void check_state_slots(int64_t rows, StateSlots slots, int64_t count) {
  const Bounds bounds{"state slot", kNoSlot, count};
  for (int64_t s = 0, row = 0; row < rows; row += slots.query_lengths[s++]) {
    if (s == slots.capacity || slots.query_lengths[s] < 1 || slots.query_lengths[s] > rows - row) {
      throw std::out_of_range("the query lengths do not add up to the rows");
    }
    check_indices(slots.reads + s, 1, bounds);
  }
  check_indices(slots.writes, rows, bounds);
}

void check_segments(int64_t rows, Segments segments) {
  int64_t start = 0;
  for (int64_t s = 0; s < segments.count; start += segments.lengths[s++]) {
    const int64_t length = segments.lengths[s];
    if (length == 0 && start == rows) continue;  // A captured step has spare segments.
    if (length < 1 || length > rows - start) throw std::out_of_range("a segment's length does not fit the rows");
  }
  if (start < rows) throw std::out_of_range("the segments' lengths add up to less than the rows");
}

}  // namespace NYBBLE_ISA
