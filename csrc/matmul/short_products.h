// The int8 microkernel for short blocks, for each instruction set: one group's decoded weights times a few rows.
#pragma once

#include "matmul/integer_panels.h"

namespace NYBBLE_ISA {

// The weights of one group's share of a block, as unsigned bytes below 2^kWidth.
//
// `set` takes a quad's. `multiply` gives a few rows' sums of (weight - zero point) * activation. The row's header has
// what the sums must start from, so the zero point costs nothing.
template <int kWidth, int kGroups>
class GroupWeights {
 public:
  static constexpr int kGroupQuads = kQuads / kGroups;
  using Header = ShortHeader<kGroups>;

#ifdef __AVX512VNNI__

  // Winograd's inner product, which long_products.h explains, needs 128 added to every other quad.
  NYBBLE_INLINE void set(int quad, int column, Ints bytes) {
    quads_[quad][column] = kWidth <= kWinogradWidth && quad % 2 ? bytes | splat(~0x7F7F7F7F) : bytes;
  }

  NYBBLE_INLINE void prepare_winograd() {
    NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
      weights_term_[c] = Ints{};
      NYBBLE_UNROLL for (int quad = 0; quad < kGroupQuads; quad += 2) {
        add_byte_products(weights_term_[c], quads_[quad + 1][c], quads_[quad][c]);
      }
    }
  }

  // kWinograd of the sums take Winograd's way, the left column's first.
  template <int kWinograd, int kRows>
  NYBBLE_INLINE void multiply(const int8_t* x, const Header* headers, int group, Ints (&sums)[kRows][kColumns]) const {
    NYBBLE_UNROLL for (int quad = 0; quad < kGroupQuads; quad += 2) {
      NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
        const int8_t* inputs = x + r * kShortBlock + 4 * quad;
        const Ints x1 = splat(read<int32_t>(inputs)), x2 = splat(read<int32_t>(inputs + 4));
        const GroupSums& row = headers[r].groups[group];
        NYBBLE_UNROLL for (int c = kColumns - 1; c >= 0; --c) {
          const Ints w1 = quads_[quad][c], w2 = quads_[quad + 1][c];
          if (c * kRows + r < kWinograd) {
            if (quad == 0) sums[r][c] = _mm512_sub_epi32(splat(row.winograd_start), weights_term_[c]);
            add_byte_products(sums[r][c], _mm512_add_epi8(x1, w2), _mm512_add_epi8(x2, w1));
          } else {
            if (quad == 0) sums[r][c] = splat(row.start);
            add_byte_products(sums[r][c], w1, x1);
            add_byte_products(sums[r][c], w2, x2);
          }
        }
      }
    }
  }

#elif defined(__aarch64__)

  // Both sides of NEON's dot product have a sign, so whole bytes are centred by flipping their top bit.
  NYBBLE_INLINE void set(int quad, int column, Ints bytes) {
    quads_[quad][column] = kWidth == 8 ? bytes ^ splat(~0x7F7F7F7F) : bytes;
  }

  template <int, int kRows>
  NYBBLE_INLINE void multiply(const int8_t* x, const Header* headers, int group, Ints (&sums)[kRows][kColumns]) const {
    NYBBLE_UNROLL for (int quad = 0; quad < kGroupQuads; ++quad) {
      NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
        const Ints inputs = splat(read<int32_t>(x + r * kShortBlock + 4 * quad));
        NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
          const Ints before = quad == 0 ? splat(headers[r].groups[group].start) : sums[r][c];
          sums[r][c] = add_byte_products(before, quads_[quad][c], inputs);
        }
      }
    }
  }

#else

  // Without VNNI, byte products come in 16 bits, and are widened just before they could overflow. Whole bytes would
  // saturate at once, so they are multiplied as two planes of nibbles.
  NYBBLE_INLINE void set(int quad, int column, Ints bytes) { quads_[quad][column] = bytes; }

  template <int, int kRows>
  NYBBLE_INLINE void multiply(const int8_t* x, const Header* headers, int group, Ints (&sums)[kRows][kColumns]) const {
    constexpr int kPlanes = kWidth == 8 ? 2 : 1, kRun = std::min(kGroupQuads, 128 >> kWidth / kPlanes);
    NYBBLE_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
      NYBBLE_UNROLL for (int first = 0; first < kGroupQuads; first += kRun) {
        Ints shorts[kRows][kColumns];
        NYBBLE_UNROLL for (int quad = first; quad < first + kRun; ++quad) {
          Ints weights[kColumns];
          NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
            weights[c] = kPlanes == 1 ? quads_[quad][c] : shift_right(quads_[quad][c], 4 * plane) & splat(0x0F0F0F0F);
          }
          NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
            const Ints inputs = splat(read<int32_t>(x + r * kShortBlock + 4 * quad));
            NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
              const Ints products = multiply_byte_pairs(weights[c], inputs);
              if (quad == first) shorts[r][c] = products;
              if (quad != first) asm volatile("vpaddw %1, %0, %0" : "+v"(shorts[r][c]) : "v"(products));
            }
          }
        }
        NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
          NYBBLE_UNROLL for (int c = 0; c < kColumns; ++c) {
            const Ints before = plane + first == 0 ? splat(headers[r].groups[group].start) : sums[r][c];
            sums[r][c] = add(before, multiply_short_pairs(shorts[r][c], splat(0x00010001 << 4 * plane)));
          }
        }
      }
    }
  }

#endif

 private:
  Ints quads_[kGroupQuads][kColumns];
  [[maybe_unused]] Ints weights_term_[kColumns];
};

}  // namespace NYBBLE_ISA
