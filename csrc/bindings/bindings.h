// The kernels as Python sees them. A call checks its arguments, and then either runs or is recorded on a tape.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/variant.h>

#include "bindings/arguments.h"
#include "bindings/tape.h"

namespace NYBBLE_ISA {

class Kernels {
 public:
  explicit Kernels(int threads) : pool_(checked_threads(threads)) {}

  void start_tape(int64_t capacity) {
    require(!tape_, "a tape", "is already being recorded");
    tape_.emplace(capacity);
  }

  Tape finish_tape() {
    require(tape_.has_value(), "no tape", "is being recorded");
    return *std::exchange(tape_, std::nullopt);
  }

  void replay(const Tape& tape, int64_t rows) {
    run([&](Pool& pool) { tape.replay(pool, rows); });
  }

  // Runs or records kernel(pool, rows, values...), for as many rows as `model` has.
  template <typename Kernel, typename... Values>
  void submit(const Arguments& arguments, const Array& model, Kernel kernel, Values... values) {
    const int64_t rows = model.shape(0);
    const auto call = [=](Pool& pool, int64_t live_rows) { kernel(pool, live_rows, values...); };
    if (tape_) return tape_->record(arguments, rows, call);
    run([&](Pool& pool) {
      for (const Check& check : arguments.checks()) check(rows);
      call(pool, rows);
    });
  }

  template <typename Work>
  void run(const Work& work) {
    const nanobind::gil_scoped_release release;
    const std::lock_guard lock(mutex_);  // The pool takes one job at a time.
    work(pool_);
  }

 private:
  static int checked_threads(int threads) {
    constexpr int kMostThreads = 1 << 14;
    require(threads > 0 && threads <= kMostThreads, "threads", "is out of range");
    return threads;
  }

  Pool pool_;
  std::mutex mutex_;
  std::optional<Tape> tape_;
};

void bind_matmul(nanobind::module_& module, nanobind::class_<Kernels>& kernels);
void bind_attention(nanobind::module_& module, nanobind::class_<Kernels>& kernels);
void bind_recurrent(nanobind::class_<Kernels>& kernels);
void bind_elementwise(nanobind::module_& module, nanobind::class_<Kernels>& kernels);
void bind_collectives(nanobind::module_& module, nanobind::class_<Kernels>& kernels);
void bind_sampling(nanobind::module_& module, nanobind::class_<Kernels>& kernels);

}  // namespace NYBBLE_ISA
