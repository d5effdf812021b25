// Says which of the kernel modules this processor can run. Built for any x86-64.

#include <nanobind/nanobind.h>

NB_MODULE(_processor, module) {
  module.def("instruction_sets", [] {
    nanobind::list best_first;
    // Every processor with AVX2 and FMA has F16C too.
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (avx512 && __builtin_cpu_supports("avx512vnni")) best_first.append("avx512-vnni");
    if (avx512) best_first.append("avx512");
    if (avx2) best_first.append("avx2");
    return best_first;
  });
}
