find_package(nlohmann_json REQUIRED)

winnow_test(engine
  SOURCES
    dense_test.cc generation_test.cc harness.cc invariance_test.cc lifecycle_test.cc long_context_test.cc
    diagnostics/doctor_test.cc diagnostics/step_benchmark_test.cc diagnostics/verification_test.cc
    executor/cache_gatherer_test.cc executor/offload_test.cc executor/page_swapper_test.cc
    executor/parallel_load_test.cc executor/pipeline_test.cc executor/splits_test.cc executor/tp_group_test.cc
    plan/memory_plan_test.cc plan/partition_test.cc plan/speed_estimate_test.cc
    scheduler/chunk_sizer_test.cc scheduler/mixed_step_test.cc scheduler/prefix_cache_test.cc
    scheduler/scheduler_test.cc scheduler/turns_test.cc
    spec/draft_policy_test.cc spec/prompt_lookup_test.cc ../support/shared_gpus.cc
  LIBRARIES winnow_engine nlohmann_json::nlohmann_json)

if(WINNOW_CUDA)
  winnow_test(gpu_memory SOURCES plan/gpu_memory_test.cc harness.cc
    LIBRARIES winnow_engine nlohmann_json::nlohmann_json)
  set_tests_properties(gpu_memory PROPERTIES RUN_SERIAL ON) # It reads the GPU's free memory, which other tests change.
endif()

if(WINNOW_EMULATE_CUDA)
  winnow_test(multi_gpu SOURCES executor/multi_gpu_test.cc executor/offload_test.cc harness.cc
    LIBRARIES winnow_emulator winnow_engine nlohmann_json::nlohmann_json)
endif()
