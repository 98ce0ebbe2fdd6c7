find_package(nlohmann_json REQUIRED)

winnow_test(engine
  SOURCES
    dense_test.cc depth_test.cc generation_test.cc gpu_memory_test.cc harness.cc invariance_test.cc lifecycle_test.cc
    long_context_test.cc memory_plan_test.cc mixed_step_test.cc partition_test.cc pipeline_test.cc prefix_cache_test.cc
    projection_test.cc scheduler_test.cc splits_test.cc step_benchmark_test.cc team_test.cc verification_test.cc
  LIBRARIES winnow_engine nlohmann_json::nlohmann_json)
