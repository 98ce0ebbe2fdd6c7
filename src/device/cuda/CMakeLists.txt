# Routing and sizing need no toolkit, so that every build can test them and plan for a GPU.
winnow_library(cuda_dispatch SOURCES gpu_spec.cc matrix_layout.cc dispatch.cc startup_check.cc workspace.cc PUBLIC winnow_base)

if(NOT WINNOW_CUDA AND NOT WINNOW_EMULATE_CUDA)
  winnow_library(cuda SOURCES absent.cc PUBLIC winnow_base)
  return()
endif()

winnow_library(cuda
  SOURCES
    benchmark_support.cc cuda_device.cc expert_streamer.cc gemm_library.cc offloader.cc stream.cc transfer.cc
    kernels/copy_pages.cu kernels/probe.cu kernels/recurrent.cu kernels/rowwise.cu kernels/sampler.cu kernels/streams.cu
    kernels/gemm/gemm.cu kernels/gemm/helpers.cu kernels/gemm/library.cu kernels/gemm/sm80.cu
    kernels/gemm/sm80_large_m.cu kernels/gemm/sm90_fp8.cu kernels/gemm/sm90_large_m.cu kernels/gemm/sm90_small_m.cu
    kernels/gqa/attention.cu kernels/gqa/finish_projections.cu
    kernels/indexer/merge_candidates.cu kernels/indexer/score_prefill_sm90.cu kernels/indexer/score_sm80.cu
    kernels/indexer/top_k.cu
    kernels/kda/chunked.cu kernels/kda/stepwise.cu
    kernels/mla/decode_sm90.cu kernels/mla/finish_projections.cu kernels/mla/merge_selections.cu
    kernels/mla/prefill_sm80.cu kernels/mla/prefill_sm90.cu kernels/mla/sm80.cu
    kernels/moe/combine.cu kernels/moe/down_combine.cu kernels/moe/permute.cu kernels/moe/router.cu
    kernels/offload/handover.cu kernels/offload/panel_gemm.cu
    kernels/quant/pack.cu
    ops/ffn.cc ops/gemms.cc ops/gqa.cc ops/mla.cc ops/offloaded_experts.cc ops/ops.cc
  PUBLIC winnow_base
  PRIVATE winnow_cpu winnow_cuda_dispatch winnow_offload)

if(WINNOW_EMULATE_CUDA)
  emulate_cuda(winnow_cuda)
else()
  target_sources(winnow_cuda PRIVATE tma_descriptor.cc)
  target_link_libraries(winnow_cuda PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
  foreach(family IN LISTS cutlass_families)
    winnow_cutlass(winnow_cuda cutlass/sm${family}.cu ${family}f)
  endforeach()
endif()
