# libsluice, shared and static. Both are made from one object, in which the library's parts and the CUDA runtime
# are already linked and every name but sluice_* is local. So no name can clash with one of the user's, and
# linking needs no CUDA toolkit.
set(library_needs pcre2-8 json-c xxhash uring png jpeg webp gif pthread m)
if(SLUICE_CUDA_RUNTIME)
  list(APPEND library_needs stdc++ dl rt)
endif()

set(prelinked ${PROJECT_BINARY_DIR}/sluice.o)
# C++ inline functions come in groups, of which the user's linker could keep another copy and drop our local one.
add_custom_command(OUTPUT ${prelinked}
  COMMAND ${CMAKE_C_COMPILER} -r -nostdlib -o ${prelinked} -Wl,--force-group-allocation
    -Wl,--whole-archive $<TARGET_FILE:sluice_core> $<TARGET_FILE:sluice_gpu> -Wl,--no-whole-archive
    ${SLUICE_CUDA_RUNTIME}
  COMMAND ${CMAKE_OBJCOPY} --wildcard --keep-global-symbol=sluice_* ${prelinked}
  DEPENDS sluice_core sluice_gpu
  VERBATIM)
add_custom_target(sluice_prelinked DEPENDS ${prelinked}) # or the two libraries would race to make it

add_library(sluice_shared SHARED ${prelinked})
add_library(sluice_static STATIC ${prelinked})
set_target_properties(sluice_shared PROPERTIES
  EXPORT_NAME sluice VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
set_target_properties(sluice_static PROPERTIES EXPORT_NAME static)
foreach(library sluice_shared sluice_static)
  add_dependencies(${library} sluice_prelinked)
  set_target_properties(${library} PROPERTIES OUTPUT_NAME sluice LINKER_LANGUAGE C)
  target_include_directories(${library} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_link_libraries(${library} PRIVATE ${library_needs})
endforeach()
