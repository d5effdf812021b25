#include "runtime/pool.h"

#include <algorithm>
#include <utility>

#include "runtime/spin.h"

namespace NYBBLE_ISA {

Pool::Pool(int threads) : threads_(threads), runs_(threads) {
  try {
    for (int i = 1; i < threads; ++i) workers_.emplace_back([this, i] { serve(i); });
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (auto& worker : workers_) worker.join();
}

void Pool::share(const Job& job) {
  job_ = job;
  unfinished_.store(job.items, std::memory_order_relaxed);
  for (int i = threads_; i-- > 0;) {
    runs_[i].end = divide_up(job.items * (i + 1), threads_);
    runs_[i].unclaimed.store(runs_[i].end - divide_up(job.items * i, threads_), std::memory_order_release);
  }
  std::atomic_thread_fence(std::memory_order_seq_cst);  // A thread that is falling asleep sees its run, or is seen.
  if (sleepers_ > 0) {
    const std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  take_part(0);
  while (!spin_until([this] { return unfinished_ == 0; })) std::this_thread::yield();
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void Pool::take_part(int thread) {
  int64_t done = 0;
  for (int i = 0; i < threads_; ++i) {
    while (const int64_t count = run_some(runs_[(thread + i) % threads_])) done += count;
  }
  if (done > 0) unfinished_ -= done;
}

// Claims shrink as a run ends, for an even finish. Returns the items done.
int64_t Pool::run_some(Run& run) {
  int64_t left = run.unclaimed;
  int64_t count;
  do {
    if (left == 0) return 0;
    count = std::max<int64_t>(1, left / 4);
  } while (!run.unclaimed.compare_exchange_weak(left, left - count));
  // The job is read only after the claim, which keeps it from ending.
  try {
    job_.run_range(job_.work, run.end - left, run.end - left + count);
  } catch (...) {
    const std::lock_guard lock(mutex_);
    failure_ = std::current_exception();
  }
  return count;
}

void Pool::serve(int thread) {
  const auto has_work = [&] { return runs_[thread].unclaimed > 0; };
  while (true) {
    while (spin_until(has_work)) take_part(thread);
    std::unique_lock lock(mutex_);
    if (stopping_) return;
    ++sleepers_;
    // Any wake-up leads back to spinning: even if its job is already over, the next one is near.
    if (!has_work()) wake_.wait(lock);
    --sleepers_;
  }
}

}  // namespace NYBBLE_ISA
