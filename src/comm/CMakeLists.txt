find_package(Threads REQUIRED)

winnow_library(comm
  SOURCES communicator.cc host_link.cc sum_check.cc thread_group.cc
  PUBLIC winnow_device
  PRIVATE winnow_cpu Threads::Threads)

if(NOT WINNOW_CUDA AND NOT WINNOW_EMULATE_CUDA)
  target_sources(winnow_comm PRIVATE cuda/absent.cc)
  return()
endif()

target_sources(winnow_comm PRIVATE cuda/exchange.cu cuda/gpu_group.cc cuda/nccl.cc)
target_link_libraries(winnow_comm PRIVATE winnow_cuda ${CMAKE_DL_LIBS})
if(WINNOW_EMULATE_CUDA)
  emulate_cuda(winnow_comm)
else()
  target_link_libraries(winnow_comm PRIVATE CUDA::cudart_static)
endif()
