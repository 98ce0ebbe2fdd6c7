cmake_minimum_required(VERSION 3.25)
project(winnow VERSION 0.1.0 LANGUAGES CXX)

option(WINNOW_CUDA "Build the CUDA device" OFF)
option(WINNOW_ALL_GPUS "Compile the kernels for every supported GPU, in place of CMAKE_CUDA_ARCHITECTURES" OFF)
option(WINNOW_EMULATE_CUDA "Build the CUDA device to run on the CPU, slowly, for testing its kernels" OFF)
option(WINNOW_TESTS "Build the tests" ON)
option(WINNOW_WERROR "Treat warnings as errors" OFF)

include(cmake/toolchain.cmake)
include(cmake/targets.cmake)
include(cmake/xgrammar.cmake)
add_subdirectory(tests/device/cuda/emulator EXCLUDE_FROM_ALL)

# Each folder uses only those before it.
set(layers base checkpoint text device comm model engine server cli)
foreach(layer IN LISTS layers)
  add_subdirectory(src/${layer})
endforeach()
include(cmake/install.cmake)

if(WINNOW_TESTS)
  enable_testing()
  find_package(GTest REQUIRED)
  foreach(layer IN ITEMS support ${layers})
    add_subdirectory(tests/${layer})
  endforeach()
  add_subdirectory(bench)
endif()
