cmake_minimum_required(VERSION 3.18...4.1)
project(ditfuse LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY $<1:${CMAKE_BINARY_DIR}/modules>)
include_directories(csrc)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# NO_EXTRAS: link-time optimisation could move one instruction set's code into another's functions.
pybind11_add_module(_cpu NO_EXTRAS csrc/cpu/module.cpp)

# The same kernel sources are compiled once for each instruction set, each into its own namespace.
function(add_cpu_kernels isa)
  add_library(cpu_${isa} OBJECT csrc/cpu/norm_modulate.cpp csrc/cpu/qk_norm_rope.cpp)
  target_compile_definitions(cpu_${isa} PRIVATE DITFUSE_ISA=${isa} DITFUSE_SIMD_HEADER="cpu/simd_${isa}.h")
  target_compile_options(cpu_${isa} PRIVATE ${ARGN})
  target_link_libraries(_cpu PRIVATE cpu_${isa})
  set(isas ${isas} ${isa} PARENT_SCOPE)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT MSVC)
  add_cpu_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  add_cpu_kernels(avx2 -mavx2 -mfma -mf16c)
  target_compile_definitions(_cpu PRIVATE DITFUSE_X86)
endif()
add_cpu_kernels(portable)

# On Linux this shares torch's OpenMP runtime and its threads. On macOS a second runtime would abort the process.
set(threading "one thread")
if(NOT APPLE)
  find_package(OpenMP COMPONENTS CXX)
endif()
if(OpenMP_CXX_FOUND)
  target_link_libraries(_cpu PRIVATE OpenMP::OpenMP_CXX)
  set(threading "OpenMP")
endif()

list(JOIN isas ", " isas)
file(WRITE ${CMAKE_BINARY_DIR}/cpu_summary.txt
     "built with ${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION} (${isas}; ${threading})")
