find_package(hwy REQUIRED)

winnow_test(comm
  SOURCES cluster_test.cc ../device/harness.cc group_test.cc link_test.cc ../support/shared_gpus.cc
  LIBRARIES winnow_comm hwy::hwy)
if(WINNOW_CUDA OR WINNOW_EMULATE_CUDA)
  target_sources(comm_test PRIVATE cuda/algorithms_test.cc)
endif()
