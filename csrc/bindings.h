// The kernels as Python sees them. A call checks its arguments, and then either runs or is recorded on a tape.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>

#include <functional>

#include "arguments.h"

namespace NYBBLE_ISA {

using Call = std::function<void(Pool& pool, int64_t rows)>;

// Calls that were recorded with `capacity` rows, and can be replayed on fewer. The tape holds bare addresses, so
// whoever records it keeps the arrays and weights alive.
struct Tape {
  int64_t capacity;
  std::vector<Call> calls;
};

class Kernels {
 public:
  explicit Kernels(int threads) : pool_(threads) {}

  void start_tape(int64_t capacity) { tape_ = Tape{capacity, {}}; }
  Tape finish_tape() { return std::exchange(tape_, std::nullopt).value(); }

  void replay(const Tape& tape, int64_t rows) {
    require(rows > 0 && rows <= tape.capacity, "rows", "does not fit the tape");
    run([&](Pool& pool) {
      for (const Call& call : tape.calls) call(pool, rows);
    });
  }

  // Runs or records kernel(pool, rows, arguments...), for as many rows as `model` has.
  template <typename Kernel, typename... Arguments>
  void submit(const Array& model, Kernel kernel, Arguments... arguments) {
    const int64_t rows = model.shape(0);
    const Call call = [=](Pool& pool, int64_t live_rows) { kernel(pool, live_rows, arguments...); };
    if (!tape_) return run([&](Pool& pool) { call(pool, rows); });
    require(rows == tape_->capacity, "a recorded call", "does not have one row a token");
    tape_->calls.push_back(call);
  }

  template <typename Work>
  void run(const Work& work) {
    const nanobind::gil_scoped_release release;
    const std::lock_guard lock(mutex_);  // The pool takes one job at a time.
    work(pool_);
  }

 private:
  Pool pool_;
  std::mutex mutex_;
  std::optional<Tape> tape_;
};

void bind_products(nanobind::module_& module, nanobind::class_<Kernels>& kernels);
void bind_attention(nanobind::module_& module, nanobind::class_<Kernels>& kernels);
void bind_small_operations(nanobind::module_& module, nanobind::class_<Kernels>& kernels);

}  // namespace NYBBLE_ISA
