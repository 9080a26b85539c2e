# Defines sluice_gpu, the library that holds backend_open_cuda(): the CUDA backend where nvcc is found, and
# otherwise a refusal.
if(SLUICE_CUDA)
  find_program(SLUICE_NVCC NAMES $ENV{CUDACXX} nvcc HINTS /usr/local/cuda/bin)
endif()
if(NOT SLUICE_CUDA OR NOT SLUICE_NVCC)
  unset(SLUICE_CUDA_RUNTIME CACHE)
  if(SLUICE_CUDA AND CMAKE_CUDA_ARCHITECTURES)
    message(FATAL_ERROR "GPU generations were asked for, but nvcc was not found. Put it on the PATH, or build "
      "for the CPU only with CMAKE_FLAGS=-DSLUICE_CUDA=OFF")
  elseif(SLUICE_CUDA)
    message(NOTICE "nvcc was not found, so this build runs on the CPU only")
  endif()
  add_library(sluice_gpu STATIC src/ops/cuda/absent.c)
  target_link_libraries(sluice_gpu PUBLIC sluice_core)
  return()
endif()

# By default, the GPUs in this machine; with none that we can use, an H100 or H200.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE capabilities ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" capabilities "${capabilities}")
  list(FILTER capabilities EXCLUDE REGEX "^[0-7]\\.")
  list(REMOVE_DUPLICATES capabilities)
  string(REPLACE "." "" capabilities "${capabilities}")
  if(NOT capabilities)
    set(capabilities 90)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${capabilities} CACHE STRING "GPU generations to compile for, such as 90;121")
endif()

if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${SLUICE_NVCC})
endif()
enable_language(CUDA)
find_library(SLUICE_CUDA_RUNTIME libcudart_static.a HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} REQUIRED)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_FLAGS_RELEASE "-O2") # assertions stay on

set(kernel_warnings -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers,-Wno-unused-parameter
  $<$<BOOL:${SLUICE_WERROR}>:-Werror=all-warnings>)

file(GLOB kernel_sources CONFIGURE_DEPENDS src/device/cuda/*.cu src/ops/cuda/*.cu)
add_library(sluice_gpu STATIC ${kernel_sources})
target_link_libraries(sluice_gpu PUBLIC sluice_core)
target_compile_options(sluice_gpu PRIVATE ${kernel_warnings})

# Hopper's own instructions need a target of their own, which no other GPU can run.
if(SLUICE_HOPPER AND CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)90")
  add_library(sluice_hopper OBJECT src/ops/cuda/hopper/matmul.cu)
  set_target_properties(sluice_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
  target_include_directories(sluice_hopper PRIVATE include src)
  target_compile_options(sluice_hopper PRIVATE ${kernel_warnings} -gencode=arch=compute_90a,code=sm_90a)
  target_sources(sluice_gpu PRIVATE $<TARGET_OBJECTS:sluice_hopper>)
  target_compile_definitions(sluice_gpu PRIVATE SLUICE_HOPPER)
endif()
