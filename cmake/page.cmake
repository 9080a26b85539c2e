# Builds the files of src/server/page/ into the server, as the table that page.h declares.
# CMake writes the bytes itself, so no program has to run on the build machine.
function(embed_page target)
  file(GLOB paths CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/server/page/[a-z]*[a-z])
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${paths})
  set(type.html "text/html; charset=utf-8")
  set(type.css "text/css; charset=utf-8")
  set(type.js "text/javascript; charset=utf-8")
  set(type.svg "image/svg+xml")

  set(rows "")
  foreach(path IN LISTS paths)
    cmake_path(GET path FILENAME name)
    cmake_path(GET path EXTENSION LAST_ONLY extension)
    if(NOT DEFINED type${extension}) # such as an editor's backup
      continue()
    endif()
    file(SIZE ${path} size)
    file(READ ${path} hex HEX)
    string(REGEX REPLACE "(..)" "\\\\x\\1" bytes "${hex}")
    string(APPEND rows "    {\"${name}\", \"${type${extension}}\", {\"${bytes}\", ${size}}},\n")
  endforeach()

  set(source ${PROJECT_BINARY_DIR}/page_files.c)
  file(CONFIGURE OUTPUT ${source} @ONLY CONTENT
    "#include \"server/page.h\"\n\nconst page_file PAGE_FILES[] = {\n@rows@    {0}};\n")
  target_sources(${target} PRIVATE ${source})
endfunction()

embed_page(sluice_server)
