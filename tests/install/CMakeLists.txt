cmake_minimum_required(VERSION 3.13)
project(program C)

find_package(tenshm 99 QUIET)
if(tenshm_FOUND)
  message(FATAL_ERROR "tenshm ${tenshm_VERSION} passed for version 99")
endif()

# A project that asks for an earlier version still finds this one.
find_package(tenshm 0.1 REQUIRED)
find_package(tenshm 0.2 REQUIRED)
add_executable(program "${EXAMPLE}")
target_link_libraries(program PRIVATE tenshm::tenshm)
