# Chooses nvcc and the GPU generations, and checks that they suit each other. Both are chosen afresh each time,
# so the cache holds only what the user asked for, and not even that once it has been refused.
#
# Sets nvcc (false if there is none), nvcc_version and CMAKE_CUDA_ARCHITECTURES.

set(cpu_remedy "or build for the CPU only with CMAKE_FLAGS=-DSLUICE_CUDA=OFF")

function(refuse_cuda)
  unset(CMAKE_CUDA_ARCHITECTURES CACHE)
  unset(CMAKE_CUDA_COMPILER CACHE)
  message(FATAL_ERROR ${ARGN})
endfunction()

# ---- The compiler
set(named_nvcc "$CACHE{CMAKE_CUDA_COMPILER}")
if(NOT named_nvcc)
  set(named_nvcc "$ENV{CUDACXX}")
endif()
if(named_nvcc)
  find_program(nvcc NAMES "${named_nvcc}" NO_CACHE NO_DEFAULT_PATH PATHS ENV PATH)
  if(NOT nvcc)
    refuse_cuda("CUDACXX or CMAKE_CUDA_COMPILER names ${named_nvcc}, which is not a program")
  endif()
else()
  # The last resort is the one that this folder used before, since sudo has a PATH of its own.
  get_filename_component(last_folder "${SLUICE_NVCC}" DIRECTORY)
  find_program(nvcc nvcc NO_CACHE NO_DEFAULT_PATH PATHS ENV PATH /usr/local/cuda/bin ${last_folder})
endif()
if(NOT nvcc)
  if(CMAKE_CUDA_ARCHITECTURES)
    refuse_cuda("GPU generations were asked for, but nvcc was not found. Put it on the PATH, ${cpu_remedy}")
  endif()
  message(NOTICE "nvcc was not found, so this build runs on the CPU only")
  return()
endif()

execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE nvcc_banner ERROR_QUIET)
if(NOT nvcc_banner MATCHES "release ([0-9]+\\.[0-9]+)")
  refuse_cuda("${nvcc} --version names no CUDA release. Set CUDACXX to a working nvcc, ${cpu_remedy}")
endif()
set(nvcc_version ${CMAKE_MATCH_1})

# ---- The generations: by default this machine's, and with no GPU that we can use, an H100's or H200's.
if(NOT CMAKE_CUDA_ARCHITECTURES)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE visible ERROR_QUIET)
  string(REGEX MATCHALL "[^\r\n]+" visible "${visible}")
  list(FILTER visible INCLUDE REGEX "^[0-9]+\\.[0-9]$") # its errors come this way too, with numbers in them
  list(TRANSFORM visible REPLACE "\\." "")
  list(REMOVE_DUPLICATES visible)
  set(CMAKE_CUDA_ARCHITECTURES "${visible}")
  list(FILTER CMAKE_CUDA_ARCHITECTURES EXCLUDE REGEX "^[0-7].$")
  if(NOT CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 90)
    set(finding "No GPU is visible to nvidia-smi")
    if(visible)
      list(JOIN visible ", sm_" visible)
      set(finding "This machine's GPU (sm_${visible}) is older than sm_80, the first that Sluice can use")
    endif()
    message(NOTICE "${finding}, so this build is for an H100 or H200. "
      "For another GPU, name its generation: CMAKE_FLAGS=-DCMAKE_CUDA_ARCHITECTURES=89")
  endif()
endif()

# ---- The first toolkit for each generation. Of any other, nvcc itself is asked.
set(first_toolkit_12.0 80 86 87 89 90)
set(first_toolkit_12.8 100 120)
set(first_toolkit_12.9 103 121)
set(first_toolkit_13.0 110)

set(needed_version 12.0)
set(needed_by "Sluice")
foreach(target IN LISTS CMAKE_CUDA_ARCHITECTURES)
  if(NOT target MATCHES "^[0-9]+") # such as "native"
    continue()
  endif()
  set(generation ${CMAKE_MATCH_0})
  if(generation LESS 80)
    refuse_cuda("sm_${generation} is older than sm_80, the first that Sluice can use")
  endif()
  set(known FALSE)
  foreach(version 12.0 12.8 12.9 13.0)
    if(generation IN_LIST first_toolkit_${version})
      set(known TRUE)
      if(version VERSION_GREATER needed_version)
        set(needed_version ${version})
        set(needed_by sm_${generation})
      endif()
    endif()
  endforeach()
  if(NOT known)
    execute_process(COMMAND ${nvcc} --list-gpu-arch OUTPUT_VARIABLE supported ERROR_QUIET)
    if(NOT supported MATCHES "compute_${generation}(\n|$)")
      refuse_cuda("${nvcc} (CUDA ${nvcc_version}) does not know sm_${generation}. "
        "Install a newer CUDA toolkit and set CUDACXX to its nvcc, ${cpu_remedy}")
    endif()
  endif()
endforeach()
if(nvcc_version VERSION_LESS needed_version)
  refuse_cuda("${needed_by} needs CUDA ${needed_version} or later, and ${nvcc} is CUDA ${nvcc_version}. "
    "Install a newer toolkit and set CUDACXX to its nvcc, ${cpu_remedy}")
endif()

set(SLUICE_NVCC ${nvcc} CACHE INTERNAL "The nvcc that this folder was last configured with")
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^([0-9].*)" "sm_\\1" OUTPUT_VARIABLE targets)
list(JOIN targets ", " targets)
message(NOTICE "Building for ${targets} with ${nvcc} (CUDA ${nvcc_version})")
