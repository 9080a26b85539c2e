# A toolchain file for arm64, with Debian's cross-compiler. The libraries are Debian's :arm64 packages, either
# installed or unpacked by tools/unpack-arm64.sh into the folder that CMAKE_SYSROOT names.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_LIBRARY_ARCHITECTURE aarch64-linux-gnu)
set(SLUICE_CUDA OFF CACHE BOOL "The host's CUDA toolkit has no arm64 libraries")

set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
foreach(kind LIBRARY INCLUDE PACKAGE)
  set(CMAKE_FIND_ROOT_PATH_MODE_${kind} ONLY)
endforeach()

find_program(SLUICE_QEMU qemu-aarch64)
if(SLUICE_QEMU)
  set(CMAKE_CROSSCOMPILING_EMULATOR ${SLUICE_QEMU} -L ${CMAKE_SYSROOT}/)
endif()
