// The int8 microkernel for long blocks, for each instruction set: one block of a panel times a tile.
#pragma once

#include "matmul/integer_panels.h"

namespace NYBBLE_ISA {

// A block's codes, as they lie in a panel.
template <int kCodeBits>
struct InPanel {
  static constexpr int kBits = kCodeBits;
  const uint8_t* codes;

  NYBBLE_INLINE void fetch_ahead(int quad) const { prefetch_quad<kBits>(codes, quad); }
  NYBBLE_INLINE Ints operator()(int quad, int column) const { return load_quad<kBits>(codes, quad, column); }
};

// A block of 4-bit codes that were widened to bytes, for many rows to share.
struct Widened {
  static constexpr int kBits = 4;
  Ints quads[kLongBlock / 4][kColumns];

  NYBBLE_INLINE void fetch_ahead(int) const {}
  NYBBLE_INLINE Ints operator()(int quad, int column) const { return quads[quad][column]; }
};

struct Direct {};

// multiply_block computes sums of (code - kCentre) * activation over one block. On x86, the accumulating instructions
// are assembly because GCC otherwise reorders the additions, and then runs out of registers.
#ifdef NYBBLE_VNNI

template <int kBits>
constexpr float kCentre = 0;

template <typename Codes, int kRows>
NYBBLE_INLINE void multiply_block(Direct, const Codes& codes, const int8_t* x, const BlockHeader*,
                                  Ints (&sums)[kRows][kColumns]) {
  NYBBLE_UNROLL for (int quad = 0; quad < kLongBlock / 4; ++quad) {
    codes.fetch_ahead(quad);
    Ints weights[kColumns];
    NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) weights[c] = codes(quad, c);
    NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
      const Ints inputs = splat(read<int32_t>(x + r * kLongBlock + 4 * quad));
      NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
        if (quad == 0) sums[r][c] = Ints{};
        add_byte_products(sums[r][c], weights[c], inputs);
      }
    }
  }
  asm volatile("" ::: "memory");  // Or the caller's totals would compete with the sums for registers.
}

// AMD's cores have four vector units, of which only two multiply. Winograd's inner product puts the others to work:
//
//   x1 w1 + x2 w2  =  (x1 + w2 + 128) (x2 + w1)  -  (x1 + 128) x2  -  (w2 + 128) w1
//
// The second term is the row's, and its header holds it. The third is the same for all rows. So two additions stand in
// for one multiplication. Doing that in the left column alone gives all four units about equal work.
struct Winograd {};

template <int kRows>
NYBBLE_INLINE void multiply_block(Winograd, InPanel<4> codes, const int8_t* x, const BlockHeader* headers,
                                  Ints (&sums)[kRows][kColumns]) {
  // With too few rows to share it, the third term costs what the others save.
  if constexpr (kRows < 3) return multiply_block(Direct{}, codes, x, headers, sums);
  Ints weights_term = {};
  NYBBLE_UNROLL for (int step = 0; step < kLongBlock / 8; ++step) {
    codes.fetch_ahead(2 * step), codes.fetch_ahead(2 * step + 1);
    const Ints left1 = codes(2 * step, 0), left2 = codes(2 * step + 1, 0) | splat(kTopBits);
    const Ints right1 = codes(2 * step, 1), right2 = codes(2 * step + 1, 1);
    add_byte_products(weights_term, left2, left1);
    NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
      const int8_t* inputs = x + r * kLongBlock + 8 * step;
      Ints x1 = splat(read<int32_t>(inputs)), x2 = splat(read<int32_t>(inputs + 4));
      if (step == 0) sums[r][0] = splat(headers[r].start), sums[r][1] = Ints{};
      add_byte_products(sums[r][1], right1, x1);
      add_byte_products(sums[r][1], right2, x2);
      asm volatile("vpaddb %2, %0, %0; vpaddb %3, %1, %1" : "+&v"(x1), "+&v"(x2) : "v"(left2), "v"(left1));
      add_byte_products(sums[r][0], x1, x2);
    }
  }
  NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) sums[r][0] = subtract(sums[r][0], weights_term);
  asm volatile("" ::: "memory");
}

#elif defined(__aarch64__)

// Both sides of NEON's dot product have a sign, so whole bytes are centred by flipping their top bit.
template <int kBits>
constexpr float kCentre = kBits == 4 ? 0 : 0x80;

template <typename Codes, int kRows>
NYBBLE_INLINE void multiply_block(Direct, const Codes& codes, const int8_t* x, const BlockHeader*,
                                  Ints (&sums)[kRows][kColumns]) {
  NYBBLE_UNROLL for (int quad = 0; quad < kLongBlock / 4; ++quad) {
    codes.fetch_ahead(quad);
    NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
      const Ints weights = codes(quad, c) ^ splat(Codes::kBits == 8 ? kTopBits : 0);
      NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
        const Ints inputs = splat(read<int32_t>(x + r * kLongBlock + 4 * quad));
        sums[r][c] = add_byte_products(quad == 0 ? Ints{} : sums[r][c], weights, inputs);
      }
    }
  }
}

#else

// Without VNNI, byte products come in 16 bits. Half a block of (nibble - 8) * activation always fits in those, as
// 32 * 8 * 127 < 32768. So the sums start from -8 times their activations, which the header holds, may wrap on the
// way, and are widened only at the end. Whole 8-bit codes would saturate at once, so they are multiplied as two planes
// of nibbles.
template <int kBits>
constexpr float kCentre = kBits == 4 ? 0x8 : 0x88;

template <typename Codes, int kRows>
NYBBLE_INLINE void multiply_block(Direct, const Codes& codes, const int8_t* x, const BlockHeader* headers,
                                  Ints (&sums)[kRows][kColumns]) {
  NYBBLE_UNROLL for (int plane = 0; plane < Codes::kBits / 4; ++plane) {
    Ints shorts[kRows][kColumns];
    NYBBLE_UNROLL for (int quad = 0; quad < kLongBlock / 4; ++quad) {
      if (plane == 0) codes.fetch_ahead(quad);
      Ints weights[kColumns];
      NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
        weights[c] = Codes::kBits == 4 ? codes(quad, c) : shift_right(codes(quad, c), 4 * plane) & splat(0x0F0F0F0F);
      }
      NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
        const Ints inputs = splat(read<int32_t>(x + r * kLongBlock + 4 * quad));
        Ints products[] = {multiply_byte_pairs(weights[0], inputs), multiply_byte_pairs(weights[1], inputs)};
        keep_order(products[0]), keep_order(products[1]);
        NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
          const Ints before = quad == 0 ? splat(headers[r].start) : shorts[r][c];
          asm volatile("vpaddw %2, %1, %0" : "=v"(shorts[r][c]) : "v"(before), "v"(products[c]));
        }
      }
    }
    NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
      NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
        const Ints widened = multiply_short_pairs(shorts[r][c], splat(plane == 0 ? 0x00010001 : 0x00100010));
        sums[r][c] = plane == 0 ? widened : add(sums[r][c], widened);
      }
    }
    asm volatile("" ::: "memory");  // Or the next plane would reuse this one's loads, by way of the stack.
  }
}

#endif

}  // namespace NYBBLE_ISA
