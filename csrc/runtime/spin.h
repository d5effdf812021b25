// Waiting for another core without the operating system.
#pragma once

#include <chrono>

#include "simd/vector.h"

namespace NYBBLE_ISA {

// Long enough to bridge the gap between two kernels, and short enough to free the core between two steps.
constexpr std::chrono::microseconds kSpinTime{100};

template <typename Condition>
bool spin_until(const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 16; ++i) {
      if (condition()) return true;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace NYBBLE_ISA
