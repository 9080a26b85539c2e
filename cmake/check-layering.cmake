# Usage: cmake -DSOURCES=FOLDER -P check-layering.cmake
# Fails if a file under FOLDER includes a header from a folder that it may not use.

# The library. Each folder may use itself and those before it.
set(library base formats text device ops models runtime diagnose/trace engine diagnose)
# The program sees the library through sluice.h alone.
set(may_use_server base server)
set(may_use_hub base hub)
set(may_use_cli base server hub cli)

set(earlier)
foreach(folder IN LISTS library)
  list(APPEND earlier ${folder})
  set(may_use_${folder} ${earlier})
endforeach()

function(folder_of path out)
  string(REGEX MATCH "^(diagnose/trace|[^/]*)/" matched "${path}")
  set(${out} "${CMAKE_MATCH_1}" PARENT_SCOPE)
endfunction()

file(GLOB_RECURSE files RELATIVE ${SOURCES} ${SOURCES}/*.c ${SOURCES}/*.h ${SOURCES}/*.cu ${SOURCES}/*.cuh)
foreach(file IN LISTS files)
  folder_of(${file} from)
  file(STRINGS ${SOURCES}/${file} lines REGEX "^[ \t]*#[ \t]*include")
  foreach(line IN LISTS lines)
    string(REGEX MATCH "[\"<]([^\">]*)" matched "${line}")
    set(header ${CMAKE_MATCH_1})
    folder_of("${header}" to)
    list(FIND may_use_${from} "${to}" allowed)
    if(header MATCHES "\\.\\./" OR (to AND IS_DIRECTORY ${SOURCES}/${to} AND allowed EQUAL -1))
      list(JOIN may_use_${from} ", " folders)
      message(SEND_ERROR "src/${file} includes ${header}, but may use only: ${folders}. See docs/architecture.md")
    endif()
  endforeach()
endforeach()
