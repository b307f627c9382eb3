# Builds the CPU kernels: the same sources once for each instruction set, each a library of its own,
# so that no code for a newer CPU can be linked into the one for an older.
cmake_minimum_required(VERSION 3.20)
project(headrace LANGUAGES NONE)

# Headrace runs without the kernels, so a machine that cannot build them still gets a package.
macro(skip_kernels reason)
  message(WARNING "Not building the CPU kernels: ${reason}")
  return()
endmacro()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  skip_kernels("no C++ compiler was found")
endif()
enable_language(CXX)
set(CMAKE_CXX_STANDARD 20)

# Clang would link its own OpenMP, whose threads would compete with those of torch's libgomp.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU" OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
  skip_kernels("they need GCC 11 or newer")
endif()
find_package(OpenMP COMPONENTS CXX)
if(NOT OpenMP_CXX_FOUND)
  skip_kernels("OpenMP was not found")
endif()

file(GLOB kernel_sources CONFIGURE_DEPENDS csrc/*.cpp)
list(FILTER kernel_sources EXCLUDE REGEX "supported\\.cpp$")

function(add_instruction_set name)
  add_library(kernels_${name} OBJECT ${kernel_sources})
  # Without contraction, every instance of a template rounds alike, whatever its tile size.
  target_compile_options(kernels_${name} PRIVATE ${ARGN} -O2 -ffp-contract=off -fno-math-errno
                         -fPIC -fvisibility=hidden -Wall -Wextra -Wno-psabi
                         # GCC 12 says this of its own AVX-512 headers.
                         -Wno-uninitialized -Wno-maybe-uninitialized)
  target_link_libraries(kernels_${name} PUBLIC OpenMP::OpenMP_CXX)

  add_library(headrace_${name} MODULE csrc/supported.cpp)
  target_compile_definitions(headrace_${name} PRIVATE HEADRACE_${name})
  target_link_libraries(headrace_${name} PRIVATE kernels_${name})
  install(TARGETS headrace_${name} LIBRARY DESTINATION headrace/kernels/cpu)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  set(avx2 -mavx2 -mfma -mf16c -mbmi2 -mpopcnt)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl
             # Issues a tile's loads ahead of its multiplications: a tenth faster at 16 tokens.
             -fschedule-insns -fsched-pressure)
  add_instruction_set(avx2 ${avx2} -mtune=haswell)
  add_instruction_set(avx512 ${avx512} -mtune=icelake-server)
  add_instruction_set(avx512vnni ${avx512} -mavx512vnni -mtune=icelake-server)
  add_instruction_set(avx512bf16 ${avx512} -mavx512bf16 -mavx512vnni -mtune=icelake-server)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_instruction_set(neon)
else()
  skip_kernels("there are none for ${CMAKE_SYSTEM_PROCESSOR}")
endif()
