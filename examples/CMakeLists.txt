# A project of its own, built against an installed Sluice:
#   cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build-examples
cmake_minimum_required(VERSION 3.22)
project(sluice_examples LANGUAGES C)

find_package(sluice 0.1 REQUIRED)

add_executable(reply reply.c)
target_link_libraries(reply PRIVATE sluice::sluice)

add_executable(reply_static reply.c)
target_link_libraries(reply_static PRIVATE sluice::static)
