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
set(cpu_sources activation attention dequantize int8_product norm_modulate qk_norm_rope quantize_heads)
list(TRANSFORM cpu_sources REPLACE ".+" "csrc/cpu/\\0.cpp")
function(add_cpu_kernels isa header)
  add_library(cpu_${isa} OBJECT ${cpu_sources})
  target_compile_definitions(cpu_${isa} PRIVATE DITFUSE_ISA=${isa} DITFUSE_SIMD_HEADER="cpu/simd_${header}.h")
  target_compile_options(cpu_${isa} PRIVATE ${ARGN})
  target_link_libraries(_cpu PRIVATE cpu_${isa})
  set(isas ${isas} ${isa} PARENT_SCOPE)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT MSVC)
  set(avx512_flags -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavx512bf16 HAS_AVX512_BF16)
  if(HAS_AVX512_BF16)
    add_cpu_kernels(avx512_bf16 avx512 ${avx512_flags} -mavx512vnni -mavx512bf16)
    add_cpu_kernels(avx512_vnni avx512 ${avx512_flags} -mavx512vnni)
    target_compile_definitions(_cpu PRIVATE DITFUSE_AVX512_BF16)
  endif()
  add_cpu_kernels(avx512 avx512 ${avx512_flags})
  check_cxx_compiler_flag(-mavxvnni HAS_AVX_VNNI)
  if(HAS_AVX_VNNI)
    add_cpu_kernels(avx_vnni avx2 -mavx2 -mfma -mf16c -mavxvnni)
    target_compile_definitions(_cpu PRIVATE DITFUSE_AVX_VNNI)
  endif()
  add_cpu_kernels(avx2 avx2 -mavx2 -mfma -mf16c)
  target_compile_definitions(_cpu PRIVATE DITFUSE_X86)
endif()
add_cpu_kernels(portable portable)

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

# setup.py chooses the platform and the architectures, and makes the HIP sources.
if(DITFUSE_GPU)
  pybind11_add_module(_gpu NO_EXTRAS csrc/gpu/module.cpp)
endif()
if(DITFUSE_GPU STREQUAL "cuda")
  set(CMAKE_CUDA_ARCHITECTURES ${DITFUSE_GPU_ARCHITECTURES})
  enable_language(CUDA)
  file(GLOB cuda_sources csrc/gpu/*.cu)
  target_sources(_gpu PRIVATE ${cuda_sources})
  # With a static runtime, the module imports on a machine that has no CUDA library, or another version's.
  set_target_properties(_gpu PROPERTIES CUDA_ARCHITECTURES "${DITFUSE_GPU_ARCHITECTURES}" CUDA_STANDARD 17
                                        CUDA_RUNTIME_LIBRARY Static)
  target_link_options(_gpu PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
elseif(DITFUSE_GPU STREQUAL "hip")
  # Called directly, since CMake's HIP language would link a runtime. The module binds to torch's when imported.
  list(JOIN DITFUSE_GPU_ARCHITECTURES "," architectures)
  foreach(source ${HIP_SOURCES})
    get_filename_component(name ${source} NAME_WE)
    get_filename_component(folder ${source} DIRECTORY)
    add_custom_command(
      OUTPUT ${name}.o
      COMMAND ${HIP_COMPILER} -x hip -std=c++17 -O3 -fPIC -fvisibility=hidden --rocm-path=${HIP_ROOT}
              --offload-arch=${architectures} -I${folder}/.. -c ${source} -o ${name}.o
      DEPENDS ${source}
      VERBATIM)
    target_sources(_gpu PRIVATE ${name}.o)
  endforeach()
endif()
