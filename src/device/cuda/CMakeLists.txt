# Routing needs no toolkit, so that every build can test it.
winnow_library(cuda_routing SOURCES matrix_layout.cc routing.cc PUBLIC winnow_base)

if(NOT WINNOW_CUDA)
  winnow_library(cuda SOURCES absent.cc PUBLIC winnow_base)
  return()
endif()

winnow_library(cuda
  SOURCES
    cuda_device.cc
    operations.cc
    queue.cc
    transfer.cc
    workspace.cc
    kernels/attention.cu
    kernels/experts_down.cu
    kernels/finish_projections.cu
    kernels/pack.cu
    kernels/probe.cu
    kernels/product.cu
    kernels/route.cu
    kernels/rowwise.cu
    kernels/sampler.cu
    kernels/score_keys.cu
    kernels/select_keys.cu
    kernels/wide_product.cu
  PUBLIC winnow_base
  PRIVATE winnow_cuda_routing CUDA::cudart_static)
