find_package(hwy REQUIRED)
find_package(Threads REQUIRED)

winnow_library(cpu
  SOURCES
    benchmark_support.cc cache_ops.cc context.cc cpu_device.cc ffn_ops.cc gemm_kernels.cc gqa_kernels.cc gqa_ops.cc
    host.cc indexer_ops.cc mla_ops.cc packed_matrix.cc recurrent_ops.cc residual_ops.cc sampling_ops.cc
    search_kernels.cc selection.cc stream_ops.cc thread_pool.cc vector_kernels.cc
  PUBLIC winnow_base
  PRIVATE hwy::hwy Threads::Threads)

# The *_kernels.cc files are compiled once for each target. SSE is not worth its build time, and scalable vectors cannot
# be kept in arrays. Only the GEMMs use anything of AVX3_DL, which is VNNI.
target_compile_definitions(winnow_cpu PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_RVV)")
set_source_files_properties(gemm_kernels.cc PROPERTIES COMPILE_DEFINITIONS HWY_WANT_AVX3_DL)
file(GLOB kernels *_kernels.cc)
set_source_files_properties(${kernels} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON) # Each includes itself.
