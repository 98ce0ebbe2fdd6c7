add_subdirectory(cpu)
add_subdirectory(cuda)

winnow_library(device SOURCES device.cc PUBLIC winnow_base PRIVATE winnow_cpu winnow_cuda winnow_cuda_dispatch)
