// Token sampling, and a grammar's mask. One thread takes a whole row, so a token does not depend on the rows beside it.

#include "kernels.h"
#include "sampling/distribution.h"
#include "simd/vector.h"

namespace NYBBLE_ISA {

void sample(Pool& pool, int64_t rows, Output logits, const int32_t* slots, Input metadata, SamplerState state,
            int32_t* tokens) {
  pool.for_each(rows, 1, [&](int64_t row) {
    const Request request(metadata[row], state, slots[row]);
    request.penalize(logits[row]);
    request.append(tokens[row] = draw(logits[row], logits.width, request.options));
  });
}

void apply_token_bitmask(Pool& pool, int64_t rows, Output logits, const int32_t* indices, Rows<const uint8_t> bitmask) {
  using Floats = float __attribute__((vector_size(32), aligned(4), may_alias));
  using Bits = int32_t __attribute__((vector_size(32)));
  constexpr Bits kBits = {1, 2, 4, 8, 16, 32, 64, 128};
  pool.for_each(rows, 1, [&](int64_t row) {
    const uint8_t* allowed = bitmask[row];
    float* const values = logits[indices[row]];
    auto* eights = reinterpret_cast<Floats*>(values);
    const int64_t size = logits.width;
    for (int64_t i = 0; i < size / 8; ++i) eights[i] = (kBits & int32_t{allowed[i]}) != 0 ? eights[i] : -INFINITY;
    for (int64_t i = size / 8 * 8; i < size; ++i) {
      if (!(allowed[i / 8] >> i % 8 & 1)) values[i] = -INFINITY;
    }
  });
}

}  // namespace NYBBLE_ISA
