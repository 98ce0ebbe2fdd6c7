find_package(Boost 1.81 CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
pkg_check_modules(ZMQ REQUIRED IMPORTED_TARGET libzmq>=4.3)

winnow_library(comm
  SOURCES
    cluster.cc cluster_link.cc communicator.cc endpoint.cc group_tester.cc host_link.cc publisher.cc thread_group.cc
  PUBLIC winnow_device Boost::headers
  PRIVATE winnow_cpu OpenSSL::Crypto PkgConfig::ZMQ Threads::Threads)

if(NOT WINNOW_CUDA AND NOT WINNOW_EMULATE_CUDA)
  target_sources(winnow_comm PRIVATE cuda/absent.cc)
  return()
endif()

target_sources(winnow_comm PRIVATE
  cuda/custom_all_reduce.cu cuda/gpu_communicator.cc cuda/gpu_group.cc cuda/nccl.cc cuda/nccl_link.cc)
target_link_libraries(winnow_comm PRIVATE winnow_cuda ${CMAKE_DL_LIBS})
if(WINNOW_EMULATE_CUDA)
  emulate_cuda(winnow_comm)
else()
  include(${PROJECT_SOURCE_DIR}/cmake/nccl.cmake)
  target_include_directories(winnow_comm SYSTEM PRIVATE ${WINNOW_NCCL_INCLUDE_DIR})
  target_link_libraries(winnow_comm PRIVATE CUDA::cudart_static)
endif()
