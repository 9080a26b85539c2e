# What is installed. No file holds the prefix, so the tree can be moved. Each component is one Debian package.
include(CMakePackageConfigHelpers)
set(CMAKE_INSTALL_LIBDIR lib CACHE STRING "Where libraries go, under the prefix")
if(IS_ABSOLUTE ${CMAKE_INSTALL_LIBDIR})
  message(FATAL_ERROR "CMAKE_INSTALL_LIBDIR must be relative to the prefix, such as lib64")
endif()
set(libdir ${CMAKE_INSTALL_LIBDIR})

# What `make install` builds, whether or not the tests are on.
add_custom_target(installed_files)
add_dependencies(installed_files sluice sluice_shared sluice_static)

# ---- The program. It looks for the demo model at ../share/sluice.
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME program)
install(TARGETS sluice DESTINATION bin)
install(FILES models/demo.gguf DESTINATION share/sluice)
install(FILES LICENSE README.md DESTINATION share/doc/sluice)
install(DIRECTORY docs DESTINATION share/doc/sluice)
install(FILES packaging/sluice.service DESTINATION lib/systemd/system)
install(FILES packaging/completion/sluice.bash DESTINATION share/bash-completion/completions RENAME sluice)
install(FILES packaging/completion/sluice.zsh DESTINATION share/zsh/site-functions RENAME _sluice)
install(FILES packaging/completion/sluice.fish DESTINATION share/fish/vendor_completions.d)

# The map names the archives that went into the program, whose licences a package must carry.
target_link_options(sluice PRIVATE LINKER:-Map=${PROJECT_BINARY_DIR}/sluice.map)

if(CMAKE_CROSSCOMPILING AND NOT CMAKE_CROSSCOMPILING_EMULATOR)
  message(NOTICE "The man page is made by running the program, so a cross-build with no emulator has none")
else()
  set(man_writer ${PROJECT_SOURCE_DIR}/packaging/write-man-page.sh)
  add_custom_command(OUTPUT sluice.1
    COMMAND ${man_writer} sluice.1 ${CMAKE_CROSSCOMPILING_EMULATOR} $<TARGET_FILE:sluice>
    DEPENDS sluice ${man_writer}
    VERBATIM)
  add_custom_target(man_page ALL DEPENDS sluice.1)
  add_dependencies(installed_files man_page)
  install(FILES ${PROJECT_BINARY_DIR}/sluice.1 DESTINATION share/man/man1)
endif()

# ---- The library
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME development)
install(TARGETS sluice_shared sluice_static EXPORT sluice
  LIBRARY DESTINATION ${libdir} COMPONENT library NAMELINK_COMPONENT development
  ARCHIVE DESTINATION ${libdir}
  INCLUDES DESTINATION include)
install(FILES include/sluice.h DESTINATION include)
install(DIRECTORY examples DESTINATION share/doc/sluice)

install(EXPORT sluice NAMESPACE sluice:: FILE sluice-config.cmake DESTINATION ${libdir}/cmake/sluice)
write_basic_package_version_file(sluice-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/sluice-config-version.cmake DESTINATION ${libdir}/cmake/sluice)

string(REGEX REPLACE "[^/]+" ".." up_to_prefix ${libdir}/pkgconfig)
list(JOIN library_needs " -l" private_libraries)
configure_file(packaging/sluice.pc.in sluice.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/sluice.pc DESTINATION ${libdir}/pkgconfig)
