cmake_minimum_required(VERSION 3.24)
project(fastdetr_native LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
include_directories(csrc)
Python_add_library(_native MODULE WITH_SOABI
  csrc/bindings.cpp
  csrc/common/instruction_sets.cpp
  csrc/common/threads.cpp
  csrc/assignment/cpu_solver.cpp
  csrc/convolution/winograd.cpp
  csrc/deformable_attention/dispatch.cpp
  csrc/match_cost/costs.cpp
  csrc/sigmoid_loss/negatives.cpp)
target_include_directories(_native SYSTEM PRIVATE ${PYBIND11_INCLUDE_DIR})

# On Linux this resolves to the libgomp that torch has loaded, so both use one thread pool.
# Elsewhere a second OpenMP runtime in the process would abort it.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  find_package(OpenMP)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
  endif()
endif()

# The inner loops, built once per instruction set: see csrc/common/instruction_sets.h.
function(add_instruction_set name)
  add_library(${name} OBJECT
    csrc/assignment/cpu_worker.cpp
    csrc/convolution/winograd_task.cpp
    csrc/deformable_attention/task.cpp
    csrc/match_cost/costs_task.cpp
    csrc/sigmoid_loss/negatives_task.cpp)
  target_compile_options(${name} PRIVATE -fno-trapping-math -ffp-contract=fast ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma)
  add_instruction_set(avx512 -mavx512f -mavx512dq -mavx512vl -mprefer-vector-width=512)
  target_compile_definitions(_native PRIVATE FASTDETR_X86)
endif()

# The machine's own toolkit comes first, since it suits the machine's driver; then NVIDIA's wheels.
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER AND WHEEL_CUDA_ROOT)
  unset(CMAKE_CUDA_COMPILER CACHE)
  unset(CMAKE_CUDA_COMPILER)
  set(ENV{CUDACXX} "${WHEEL_CUDA_ROOT}/bin/nvcc")
  # nvcc looks in lib64, and the wheels install into lib.
  set(ENV{LIBRARY_PATH} "${WHEEL_CUDA_ROOT}/lib:$ENV{LIBRARY_PATH}")
  target_link_directories(_native PRIVATE "${WHEEL_CUDA_ROOT}/lib")
  check_language(CUDA)
endif()

if(CMAKE_CUDA_COMPILER)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES all-major)
  endif()
  enable_language(CUDA)
  target_sources(_native PRIVATE csrc/assignment/cuda_solver.cu)
  target_compile_definitions(_native PRIVATE FASTDETR_CUDA)
  target_compile_options(_native PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--threads=0>)
  set_target_properties(_native PROPERTIES
    CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" CUDA_RUNTIME_LIBRARY Static SKIP_BUILD_RPATH ON)
else()
  message(WARNING "No working nvcc: building the assignment solver for the CPU only")
endif()
