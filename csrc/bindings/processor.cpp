// Says which of the kernel modules this processor can run. Built for any x86-64, or any 64-bit Arm.

#include <nanobind/nanobind.h>

#if defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

static bool has_dot_products() {
  int answer = 0;
  size_t size = sizeof answer;
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &answer, &size, nullptr, 0) == 0 && answer != 0;
}
#elif defined(__aarch64__)
#include <sys/auxv.h>

static bool has_dot_products() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(NYBBLE_HAS_AVX_VNNI)
#include <cpuid.h>

static bool has_avx_vnni() {
  unsigned eax = 0, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 4 & 1);
}
#endif

static nanobind::list instruction_sets() {
  nanobind::list best_first;
#ifdef __aarch64__
  if (has_dot_products()) best_first.append("neon");
#else
  // Every processor with AVX2 and FMA has F16C too.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (avx512 && __builtin_cpu_supports("avx512vnni")) best_first.append("avx512-vnni");
  if (avx512) best_first.append("avx512");
#ifdef NYBBLE_HAS_AVX_VNNI
  if (avx2 && has_avx_vnni()) best_first.append("avx-vnni");
#endif
  if (avx2) best_first.append("avx2");
#endif
  return best_first;
}

NB_MODULE(_processor, module) { module.def("instruction_sets", &instruction_sets); }
