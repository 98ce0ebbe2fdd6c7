add_subdirectory(cpu)
add_subdirectory(cuda)
add_subdirectory(offload)

winnow_library(device
  SOURCES device.cc
  PUBLIC winnow_base
  PRIVATE winnow_cpu winnow_cuda winnow_cuda_dispatch winnow_offload)
