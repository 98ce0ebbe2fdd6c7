find_package(hwy REQUIRED)

# These hold the loops that make inputs and references, which are too slow unoptimised.
add_library(device_support OBJECT comparison.cc harness.cc largest.cc test_matrix.cc)
target_link_libraries(device_support PRIVATE winnow_test_support hwy::hwy)
add_library(device_references OBJECT
  gqa_test.cc kda_test.cc layer_case.cc layer_reference.cc layer_runner.cc matrix_test.cc partial_attention_test.cc
  sampling_reference.cc)
target_link_libraries(device_references PRIVATE winnow_test_support)

winnow_test(device
  SOURCES
    cpu_test.cc large_pass_test.cc layer_test.cc memory_test.cc sampling_test.cc selection_test.cc
    sequence_test.cc
    cuda/library_test.cc cuda/startup_check_test.cc
    cuda/kernels/dequantizer_test.cc cuda/kernels/fp8_activations_test.cc
  LIBRARIES device_references device_support winnow_device winnow_cpu winnow_cuda winnow_cuda_dispatch hwy::hwy)
if(WINNOW_CUDA AND "90a" IN_LIST CMAKE_CUDA_ARCHITECTURES)
  winnow_cutlass(device_test cuda/cutlass_sm90.cu 90a)
endif()

# The SIMD targets that this machine would not choose.
foreach(simd IN ITEMS avx2 portable)
  add_test(NAME device_${simd} COMMAND device_test --gtest_filter=-*Cuda*:*Independent*:*Threads*)
  set_tests_properties(device_${simd} PROPERTIES ENVIRONMENT WINNOW_TEST_SIMD=${simd})
endforeach()

add_subdirectory(cuda)
add_subdirectory(offload)
