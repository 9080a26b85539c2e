# The emulated backend, on a stand-in for each generation of GPU. Kernels are launched but not run.
add_executable(generations generations.cpp)
target_link_libraries(generations PRIVATE cuda_emulator sluice_gpu_emulated test_support)
foreach(mangled
    _Z20cudaDriverGetVersionPi
    _Z23cudaGetDevicePropertiesP14cudaDevicePropi
    _Z21cudaFuncGetAttributesP18cudaFuncAttributesPKv
    _Z20cudaFuncSetAttributePKv17cudaFuncAttributei
    _ZN8emulator6launchERK18cudaLaunchConfig_tPKvSt8functionIFvvEE)
  target_link_options(generations PRIVATE LINKER:--wrap=${mangled})
endforeach()
add_test(NAME generations COMMAND generations)
