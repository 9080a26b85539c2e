# Lets the Python tests and bench/grammar.py call the grammar library, through ctypes. A module needs the shared
# forms of the libraries, so it names the archive as a file and not as a target.
add_library(grammar_driver MODULE driver.c)
add_dependencies(grammar_driver sluice_core)
target_include_directories(grammar_driver PRIVATE $<TARGET_PROPERTY:sluice_core,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(grammar_driver PRIVATE $<TARGET_FILE:sluice_core> json-c xxhash m)
target_link_options(grammar_driver PRIVATE LINKER:-Bsymbolic)
set_target_properties(grammar_driver PROPERTIES PREFIX "" LINK_DEPENDS $<TARGET_FILE:sluice_core>)
