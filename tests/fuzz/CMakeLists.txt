# Each fuzz_<name>.c is one target. run.sh links them with libFuzzer. An ordinary build links them with
# replay.c, and runs their seeds as tests.
option(SLUICE_LIBFUZZER "Link the fuzz targets with libFuzzer; see tests/fuzz/run.sh" OFF)

add_library(fuzz_support STATIC fuzz.c script.c)
target_include_directories(fuzz_support PUBLIC ..)
target_compile_definitions(fuzz_support PRIVATE SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(fuzz_support PUBLIC sluice_server sluice_core)

file(GLOB fuzz_sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} fuzz_*.c)
foreach(source IN LISTS fuzz_sources)
  string(REPLACE ".c" "" name ${source})
  add_executable(${name} ${source} entry.c)
  target_link_libraries(${name} PRIVATE fuzz_support sluice_core sluice_gpu)
  if(SLUICE_LIBFUZZER)
    target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  else()
    target_sources(${name} PRIVATE replay.c)
    add_test(NAME ${name} COMMAND ${name})
  endif()
endforeach()

# Times requests and replies at their usual size and at ten times that. test_scaling.py counts its instructions.
add_executable(scaling scaling.c)
target_link_libraries(scaling PRIVATE fuzz_support sluice_core sluice_gpu)

add_executable(read_memory read_memory.c)
target_link_libraries(read_memory PRIVATE fuzz_support sluice_core sluice_gpu)
if(NOT CMAKE_CROSSCOMPILING) # an emulator's own memory would be counted
  add_test(NAME read_memory COMMAND read_memory)
  set_tests_properties(read_memory PROPERTIES SKIP_RETURN_CODE 77)
endif()
