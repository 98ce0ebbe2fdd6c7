find_package(hwy REQUIRED)

# These hold the loops that make inputs and references, which are too slow unoptimised.
set(optimized comparison.cc layer_case.cc layer_reference.cc layer_runner.cc test_matrix.cc)
set_source_files_properties(${optimized} PROPERTIES COMPILE_OPTIONS -O2)

winnow_test(device
  SOURCES ${optimized} harness.cc layer_test.cc
  LIBRARIES winnow_device winnow_cpu winnow_cuda hwy::hwy)

add_subdirectory(cuda)
