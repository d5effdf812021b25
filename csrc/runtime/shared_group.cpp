#include "runtime/shared_group.h"

#include <chrono>
#include <climits>
#include <thread>

#include "runtime/spin.h"

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace NYBBLE_ISA {
namespace {

// Elsewhere than on Linux, a rank polls.
void sleep_while_equal([[maybe_unused]] std::atomic<uint32_t>& word, [[maybe_unused]] uint32_t value) {
#ifdef __linux__
  const timespec most{1, 0};
  syscall(SYS_futex, &word, FUTEX_WAIT, value, &most);
#else
  std::this_thread::yield();
#endif
}

void wake_all([[maybe_unused]] std::atomic<uint32_t>& word) {
#ifdef __linux__
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX);
#endif
}

}  // namespace

void SharedGroup::all_reduce(float* x, int64_t count) const {
  Member& own = members_[rank_];
  for (; count > 0; count -= kSlotValues, x += kSlotValues) {
    const int64_t length = std::min(count, kSlotValues);
    const uint32_t terms = own.terms + 1, turn = terms % 2;
    std::copy_n(x, length, own.slots[turn]);
    own.terms = terms;
    if (own.sleepers > 0) wake_all(own.terms);
    for (int rank = 0; rank < size_; ++rank) {
      wait_for(members_[rank], terms);
      const float* term = members_[rank].slots[turn];
      rank == 0 ? std::copy_n(term, length, x) : std::transform(x, x + length, term, x, std::plus());
    }
  }
}

void SharedGroup::wait_for(Member& other, uint32_t terms) const {
  const auto has_arrived = [&] { return other.terms != terms - 1; };
  if (has_arrived() || spin_until(has_arrived)) return;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(timeout_seconds_);
  ++other.sleepers;
  while (!has_arrived() && std::chrono::steady_clock::now() < deadline) sleep_while_equal(other.terms, terms - 1);
  --other.sleepers;
  if (!has_arrived()) throw PeerTimeout("an all-reduce timed out");
}

}  // namespace NYBBLE_ISA
