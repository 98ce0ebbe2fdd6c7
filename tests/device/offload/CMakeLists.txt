# A program of its own, so that the emulator can run it without building all of device_test.
winnow_test(offload
  SOURCES experts_test.cc numa_pool_test.cc work_divider_test.cc
  LIBRARIES device_support winnow_device winnow_offload winnow_cpu winnow_cuda hwy::hwy)
