// Software prefetching, at the pace of the arithmetic that hides it.
#pragma once

#include "kernels.h"
#include "simd/vector.h"

namespace NYBBLE_ISA {

// Fetches a list of equal pieces of memory, a little at a time. It reads several pieces side by side, since the
// processor's own prefetcher then follows each, and keeps more lines in flight than instructions can.
class Prefetcher {
 public:
  explicit Prefetcher(int64_t piece_bytes) : piece_bytes_(piece_bytes) {}

  // Takes up to kMostPieces in all.
  void add(const void* piece) { std::fill_n(pieces_ + count_++, kStreams, static_cast<const char*>(piece)); }
  template <typename T>
  void add(Rows<T> rows, int64_t count) {
    for (int64_t row = 0; row < count; ++row) add(rows[row]);
  }

  // Sets the pace: so many pieces are fetched during so much work, in the caller's unit.
  void start(int64_t pieces, int64_t work) {
    const int64_t turns = divide_up(pieces, kStreams) * divide_up(piece_bytes_, kCacheLine);
    if (count_ > 0) wait_ = period_ = divide_up(work, turns);
  }

  NYBBLE_INLINE void advance(int64_t work) {
    for (wait_ -= work; wait_ <= 0; wait_ += period_) {
      NYBBLE_UNROLL for (int stream = 0; stream < kStreams; ++stream) prefetch_far(pieces_[first_ + stream] + offset_);
      if ((offset_ += kCacheLine) < piece_bytes_) continue;
      offset_ = 0;
      if ((first_ += kStreams) >= count_) period_ = kNever;
    }
  }

 private:
  static constexpr int kMostPieces = 48, kStreams = 4;
  static constexpr int64_t kNever = INT64_MAX / 2;

  const char* pieces_[kMostPieces + kStreams];  // The last is repeated, to fill the streams.
  const int64_t piece_bytes_;
  int64_t count_ = 0, first_ = 0, offset_ = 0, period_ = kNever, wait_ = kNever;
};

}  // namespace NYBBLE_ISA
