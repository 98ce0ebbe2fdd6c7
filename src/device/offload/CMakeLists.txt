find_package(hwy REQUIRED)

# All of offloading that needs no toolkit.
winnow_library(offload
  SOURCES expert_cache.cc host_experts.cc layout.cc numa_pool.cc sliced_matrix.cc work_divider.cc
  PUBLIC winnow_base
  PRIVATE winnow_cpu winnow_cuda_dispatch hwy::hwy)
