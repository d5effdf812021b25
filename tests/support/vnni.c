// Lets a processor without VNNI run the VNNI kernels as they are built: `vpdpbusd` and `vpdpwssd` trap as illegal
// instructions, and this handler does their arithmetic on the saved registers. Loading the library installs it.

#define _GNU_SOURCE
#include <cpuid.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

// The parts of the XSAVE area that hold vector registers.
enum { XMM = 1, YMM_HIGH = 2, ZMM_HIGH = 6, ZMM_16_TO_31 = 7 };
static unsigned offsets[8] = {[XMM] = 160}, sizes[8] = {[XMM] = 256};

static uint8_t* part(uint8_t* area, int which) {
  // A part that is all zeros may be marked absent instead of being saved.
  uint64_t* present = (uint64_t*)(area + 512);
  if (!(*present >> which & 1)) memset(area + offsets[which], 0, sizes[which]);
  *present |= 1 << which;
  return area + offsets[which];
}

static uint8_t* lane(uint8_t* area, int zmm, int index) {
  if (zmm >= 16) return part(area, ZMM_16_TO_31) + (zmm - 16) * 64 + index * 4;
  if (index >= 8) return part(area, ZMM_HIGH) + zmm * 32 + (index - 8) * 4;
  return part(area, index >= 4 ? YMM_HIGH : XMM) + zmm * 16 + index % 4 * 4;
}

static uint32_t multiply_bytes(const uint8_t* a, const uint8_t* b) {
  return a[0] * (int8_t)b[0] + a[1] * (int8_t)b[1] + a[2] * (int8_t)b[2] + a[3] * (int8_t)b[3];
}

static uint32_t multiply_shorts(const uint8_t* a, const uint8_t* b) {
  int16_t left[2], right[2];
  memcpy(left, a, sizeof left);
  memcpy(right, b, sizeof right);
  return (uint32_t)(left[0] * right[0]) + (uint32_t)(left[1] * right[1]);
}

static void emulate(int number, siginfo_t* info, void* context) {
  mcontext_t* machine = &((ucontext_t*)context)->uc_mcontext;
  const uint8_t* code = info->si_addr;
  // 66.0F38.W0 50 or 52 on three registers, as VEX.256 or as EVEX.512 without a mask. Anything else is really illegal.
  const int is_vex = code[0] == 0xC4 && (code[1] & 0x1F) == 2;
  const int is_evex = code[0] == 0x62 && (code[1] & 0x0F) == 2 && (code[3] & 0xF7) == 0x40;
  const uint8_t* operation = code + (is_vex ? 3 : 4);
  if (!(is_vex || is_evex) || (code[2] & 0x87) != 5 || (operation[0] & ~2) != 0x50 || operation[1] < 0xC0) {
    signal(number, SIG_DFL);
    return;
  }
  const int p0 = ~code[1], p1 = ~code[2], p2 = ~code[3];  // The prefix stores its register bits inverted.
  const int registers = is_vex ? 15 : 31;
  const int sums = ((operation[1] >> 3 & 7) | (p0 >> 4 & 8) | (p0 & 16)) & registers;
  const int first = ((p1 >> 3 & 15) | (p2 << 1 & 16)) & registers;
  const int second = ((operation[1] & 7) | (p0 >> 2 & 24)) & registers;
  uint8_t* area = (uint8_t*)machine->fpregs;
  for (int index = 0; index < (is_vex ? 8 : 16); ++index) {
    const uint8_t *a = lane(area, first, index), *b = lane(area, second, index);
    *(uint32_t*)lane(area, sums, index) += operation[0] == 0x50 ? multiply_bytes(a, b) : multiply_shorts(a, b);
  }
  machine->gregs[REG_RIP] += operation + 2 - code;
}

__attribute__((constructor)) static void install(void) {
  unsigned unused;
  for (int which = YMM_HIGH; which <= ZMM_16_TO_31; ++which) {
    __cpuid_count(0xD, which, sizes[which], offsets[which], unused, unused);
  }
  const struct sigaction action = {.sa_sigaction = emulate, .sa_flags = SA_SIGINFO};
  sigaction(SIGILL, &action, NULL);
}
