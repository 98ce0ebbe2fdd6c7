# Routing and sizing need no toolkit, so that every build can test them and plan for a GPU.
winnow_library(cuda_routing SOURCES gpu_spec.cc matrix_layout.cc routing.cc startup_check.cc workspace.cc PUBLIC winnow_base)

if(NOT WINNOW_CUDA AND NOT WINNOW_EMULATE_CUDA)
  winnow_library(cuda SOURCES absent.cc PUBLIC winnow_base)
  return()
endif()

winnow_library(cuda
  SOURCES
    cublas_lt.cc
    cuda_device.cc
    operations.cc
    queue.cc
    transfer.cc
    kernels/attention.cu
    kernels/band_attention.cu
    kernels/experts_down.cu
    kernels/finish_grouped.cu
    kernels/finish_projections.cu
    kernels/fp4_product.cu
    kernels/group_pairs.cu
    kernels/grouped_attention.cu
    kernels/list_bands.cu
    kernels/long_jobs.cu
    kernels/mix.cu
    kernels/pack.cu
    kernels/probe.cu
    kernels/product.cu
    kernels/product_ends.cu
    kernels/resident_attention.cu
    kernels/route.cu
    kernels/rowwise.cu
    kernels/sampler.cu
    kernels/score_keys.cu
    kernels/score_tiles.cu
    kernels/select_keys.cu
    kernels/short_jobs.cu
    kernels/wide_product.cu
  PUBLIC winnow_base
  PRIVATE winnow_cpu winnow_cuda_routing)

if(WINNOW_EMULATE_CUDA)
  emulate_cuda(winnow_cuda)
else()
  target_sources(winnow_cuda PRIVATE box_map.cc modules.cc)
  target_link_libraries(winnow_cuda PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
endif()
