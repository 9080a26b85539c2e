# kpool times the indexer on the GPU and on the host. kpool-emulated checks the program where there is no GPU.
add_library(kpool_objects OBJECT kpool.c kpool_host.c)
target_link_libraries(kpool_objects PUBLIC sluice_core)
target_compile_options(kpool_objects PRIVATE -ffp-contract=fast -fno-trapping-math) # the host at its best

add_executable(kpool)
target_link_libraries(kpool PRIVATE kpool_objects sluice_gpu)
if(TARGET sluice_gpu_emulated)
  enable_language(CXX)
  add_executable(kpool-emulated)
  target_link_libraries(kpool-emulated PRIVATE kpool_objects sluice_gpu_emulated)
endif()
