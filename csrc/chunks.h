// Finds each sequence's new tokens among a step's rows.
#pragma once

#include <stdexcept>

#include "kernels.h"
#include "vector.h"

namespace NYBBLE_ISA {

// Consecutive new tokens of one sequence.
struct Chunk {
  const int32_t* block_table;
  int64_t first_row, tokens, first_position;

  int64_t end_position() const { return first_position + tokens; }
  // Up to `most` tokens, from token `first` on.
  Chunk part(int64_t first, int64_t most) const {
    return {block_table, first_row + first, std::min(most, tokens - first), first_position + first};
  }
};

// Calls visit(chunk) for each sequence, once its lengths and blocks are known to be sound.
template <typename Visit>
void for_each_chunk(int64_t rows, Sequences sequences, int64_t cache_blocks, int64_t block_size, const Visit& visit) {
  for (int64_t s = 0, row = 0; row < rows; row += sequences.query_lengths[s++]) {
    if (s == sequences.capacity) throw std::out_of_range("the query lengths add up to less than the rows");
    const int64_t tokens = sequences.query_lengths[s], context = sequences.context_lengths[s];
    const int64_t blocks = divide_up(context, block_size);
    if (tokens < 1 || tokens > std::min(context, rows - row) || blocks > sequences.block_tables.width) {
      throw std::out_of_range("a sequence's lengths do not fit the rows or its block table");
    }
    check_indices("cache block", sequences.block_tables[s], blocks, 0, cache_blocks);
    visit(Chunk{sequences.block_tables[s], row, tokens, context - tokens});
  }
}

}  // namespace NYBBLE_ISA
