// All-reduce among the ranks of one host, through memory that they share.
//
// It is one-shot: each rank copies its term into its own slot, announces that, and adds up all the slots in order of
// rank. So every rank has the same bits, whatever the size of the sum. Sums use two sets of slots in turn, since a
// rank can be one sum ahead of another, but never two.
#pragma once

#include <atomic>
#include <stdexcept>

#include "kernels.h"

namespace NYBBLE_ISA {

struct PeerTimeout : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class SharedGroup {
 public:
  static constexpr int64_t kSlotValues = 1 << 16;  // A slot stays in the second-level cache.
  struct Member {
    alignas(64) std::atomic<uint32_t> terms;     // How many it has written.
    alignas(64) std::atomic<uint32_t> sleepers;  // The ranks that wait for it in the operating system.
    alignas(64) float slots[2][kSlotValues];
  };

  // `members` starts as zeros.
  SharedGroup(Member* members, int rank, int size, int64_t timeout_seconds)
      : members_(members), rank_(rank), size_(size), timeout_seconds_(timeout_seconds) {}

  void all_reduce(float* x, int64_t count) const;

 private:
  void wait_for(Member& other, uint32_t terms) const;

  Member* members_;
  int rank_, size_;
  int64_t timeout_seconds_;
};

}  // namespace NYBBLE_ISA
