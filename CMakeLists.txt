cmake_minimum_required(VERSION 3.18)
project(nybble LANGUAGES NONE)

# CMake's own messages for these two run to a page, and name no remedy.
if(NOT DEFINED CMAKE_CXX_COMPILER)
  include(CheckLanguage)
  check_language(CXX)
  if(NOT CMAKE_CXX_COMPILER)
    message(FATAL_ERROR " Nybble needs a C++ compiler. Install one: `apt install g++`, or `dnf install gcc-c++`.")
  endif()
  # The check keeps only the first word of a $CXX such as "ccache g++".
  unset(CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)
endif()
enable_language(CXX)
find_package(Python 3.11 QUIET COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  message(FATAL_ERROR " Nybble needs Python's headers. Install python3-dev with apt, or python3-devel with dnf.")
endif()

option(NYBBLE_SANITIZE "Build the kernels with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

set(CMAKE_CXX_STANDARD 17)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_processor csrc/bindings/processor.cpp)
install(TARGETS _processor DESTINATION nybble/backends/cpu)

file(GLOB KERNEL_SOURCES CONFIGURE_DEPENDS csrc/*/*.cpp)
list(FILTER KERNEL_SOURCES EXCLUDE REGEX "/processor.cpp$")

# One module for each instruction set, from the same sources. Linked together, they would share inline functions,
# and one built for AVX-512 could end up running on a processor without it.
function(add_kernels name)
  nanobind_add_module(_${name} NOMINSIZE NOSTRIP ${KERNEL_SOURCES})
  target_include_directories(_${name} PRIVATE csrc)
  # Reading these is half of the work for most files.
  target_precompile_headers(_${name} PRIVATE <nanobind/ndarray.h> ${INTRINSICS}
    <algorithm> <cmath> <condition_variable> <functional> <memory> <mutex> <thread> <vector>)
  target_compile_definitions(_${name} PRIVATE NYBBLE_ISA=${name} NYBBLE_MODULE=_${name})
  # Left to itself, the compiler would fuse a multiply and an add in one tile size and not in another.
  target_compile_options(_${name} PRIVATE ${ARGN} -ffp-contract=off -fno-math-errno -Wall)
  if(NYBBLE_SANITIZE)
    set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
    target_compile_options(_${name} PRIVATE ${sanitizers} -O1 -g1 -fno-omit-frame-pointer)
    target_compile_definitions(_${name} PRIVATE _GLIBCXX_ASSERTIONS)
    target_link_options(_${name} PRIVATE ${sanitizers})
  endif()
  target_link_libraries(_${name} PRIVATE Threads::Threads)
  install(TARGETS _${name} DESTINATION nybble/backends/cpu)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  # GCC's early scheduling, which is off on x86, hoists so many loads that the tiles no longer fit in registers.
  add_kernels(neon -march=armv8.2-a+dotprod $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
else()
  set(INTRINSICS <immintrin.h>)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
    # It warns about the undefined vectors in that header, and forgets the pragmas that would stop it once precompiled.
    add_compile_options(-Wno-uninitialized -Wno-maybe-uninitialized)
  endif()
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 ${AVX2})
  add_kernels(avx512 ${AVX512})
  add_kernels(avx512_vnni ${AVX512} -mavx512vnni -DNYBBLE_VNNI)
  # Assemblers from before 2021 lack AVX-VNNI.
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles([[int main() { asm("%{vex%} vpdpbusd %%ymm0, %%ymm1, %%ymm2" :); }]] ASSEMBLES_AVX_VNNI)
  if(ASSEMBLES_AVX_VNNI)
    add_kernels(avx_vnni ${AVX2} -DNYBBLE_VNNI)
    target_compile_definitions(_processor PRIVATE NYBBLE_HAS_AVX_VNNI)
  endif()
endif()
