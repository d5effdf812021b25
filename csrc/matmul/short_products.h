// The int8 microkernel for short blocks, for each instruction set: one group's decoded weights times a few rows.
//
// multiply_group computes sums of weight * activation, which start from what each row's header says. weights(quad,
// column) gives unsigned bytes below 2^kWidth, and is asked for the group's quads in order.
#pragma once

#include "matmul/integer_panels.h"

namespace NYBBLE_ISA {

// A few rows' share of one block of a tile.
template <int kGroups>
struct RowsOfBlock {
  static constexpr int kGroupQuads = kQuads / kGroups;
  const int8_t* codes;
  const ShortHeader<kGroups>* headers;

  NYBBLE_INLINE RowsOfBlock from(int64_t row) const { return {codes + row * kShortBlock, headers + row}; }
  NYBBLE_INLINE Ints quad(int row, int quad) const {
    return splat(read<int32_t>(codes + row * kShortBlock + 4 * quad));
  }
  NYBBLE_INLINE const GroupSums& sums(int row, int group) const { return headers[row].groups[group]; }
};

#ifdef NYBBLE_VNNI

// The first kWinograd columns take Winograd's inner product, which long_products.h explains. Their odd quads have 128
// added, and `terms` has its third term for each.
template <int kWidth, int kWinograd, int kGroups, int kRows, typename Weights>
NYBBLE_INLINE void multiply_group(const Weights& weights, const Ints* terms, RowsOfBlock<kGroups> x, int group,
                                  Ints (&sums)[kRows][kColumns]) {
  const int first = group * x.kGroupQuads;
  NYBBLE_UNROLL for (int quad = first; quad < first + x.kGroupQuads; quad += 2) {
    const Ints w1[] = {weights(quad, 0), weights(quad, 1)}, w2[] = {weights(quad + 1, 0), weights(quad + 1, 1)};
    NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
      const Ints x1 = x.quad(r, quad), x2 = x.quad(r, quad + 1);
      NYBBLE_UNROLL for (int c = kColumns - 1; c >= 0; --c) {
        if (c < kWinograd) {
          if (quad == first) sums[r][c] = subtract(splat(x.sums(r, group).winograd_start), terms[c]);
          add_byte_products(sums[r][c], add_bytes(x1, w2[c]), add_bytes(x2, w1[c]));
        } else {
          if (quad == first) sums[r][c] = splat(x.sums(r, group).start);
          add_byte_products(sums[r][c], w1[c], x1);
          add_byte_products(sums[r][c], w2[c], x2);
        }
      }
    }
  }
}

#elif defined(__aarch64__)

// Both sides of NEON's dot product have a sign, so whole bytes are centred by flipping their top bit.
template <int kWidth, int, int kGroups, int kRows, typename Weights>
NYBBLE_INLINE void multiply_group(const Weights& weights, const Ints*, RowsOfBlock<kGroups> x, int group,
                                  Ints (&sums)[kRows][kColumns]) {
  const int first = group * x.kGroupQuads;
  NYBBLE_UNROLL for (int quad = first; quad < first + x.kGroupQuads; ++quad) {
    NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
      const Ints bytes = weights(quad, c) ^ splat(kWidth == 8 ? kTopBits : 0);
      NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
        const Ints before = quad == first ? splat(x.sums(r, group).start) : sums[r][c];
        sums[r][c] = add_byte_products(before, bytes, x.quad(r, quad));
      }
    }
  }
}

#else

// Without VNNI, byte products come in 16 bits, and are widened just before they could overflow. Whole bytes would
// saturate at once, so they are multiplied as two planes of nibbles.
template <int kWidth, int, int kGroups, int kRows, typename Weights>
NYBBLE_INLINE void multiply_group(const Weights& weights, const Ints*, RowsOfBlock<kGroups> x, int group,
                                  Ints (&sums)[kRows][kColumns]) {
  constexpr int kPlanes = kWidth == 8 ? 2 : 1, kGroupQuads = kQuads / kGroups;
  constexpr int kRun = std::min(kGroupQuads, 128 >> kWidth / kPlanes);
  NYBBLE_UNROLL for (int run = 0; run < kGroupQuads; run += kRun) {
    const int first = group * kGroupQuads + run;
    Ints shorts[kPlanes][kRows][kColumns];
    NYBBLE_UNROLL for (int quad = first; quad < first + kRun; ++quad) {
      NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
        const Ints whole = weights(quad, c);
        NYBBLE_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
          const Ints bytes = kPlanes == 1 ? whole : shift_right(whole, 4 * plane) & splat(0x0F0F0F0F);
          NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
            const Ints products = multiply_byte_pairs(bytes, x.quad(r, quad));
            if (quad == first) shorts[plane][r][c] = products;
            if (quad != first) asm volatile("vpaddw %1, %0, %0" : "+v"(shorts[plane][r][c]) : "v"(products));
          }
        }
      }
    }
    NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
      NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
        if (run == 0) sums[r][c] = splat(x.sums(r, group).start);
        NYBBLE_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
          sums[r][c] = multiply_add(shorts[plane][r][c], splat(0x00010001 << 4 * plane), sums[r][c]);
        }
      }
    }
  }
}

#endif

}  // namespace NYBBLE_ISA
