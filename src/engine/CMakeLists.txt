find_package(nlohmann_json REQUIRED)
find_package(Threads REQUIRED)

winnow_library(engine
  SOURCES
    engine.cc kv_events.cc startup_log.cc stats.cc validation.cc warm_up.cc
    diagnostics/doctor.cc diagnostics/layer_comparison.cc diagnostics/step_benchmark.cc diagnostics/verification.cc
    executor/cache_gatherer.cc executor/calibration.cc executor/graph_sizes.cc executor/hosts.cc
    executor/page_swapper.cc executor/parallel_load.cc executor/pipeline.cc executor/pipeline_stage.cc
    executor/pipeline_transport.cc executor/ranks.cc executor/single_stage.cc executor/step_masks.cc
    executor/step_tables.cc executor/tp_group.cc executor/worker.cc
    plan/cards.cc plan/layouts.cc plan/memory_plan.cc plan/offloading.cc plan/partition.cc plan/planner.cc
    plan/remedies.cc plan/speed_estimate.cc
    scheduler/chunk_sizer.cc scheduler/kv_cache_manager.cc scheduler/mask_builder.cc scheduler/page_pool.cc
    scheduler/prefill_shares.cc scheduler/scheduler.cc scheduler/sequence.cc scheduler/snapshot_cache.cc
    spec/async_verifier.cc spec/draft_policy.cc spec/draft_tracker.cc spec/drafter.cc spec/pipeline_verifier.cc
    spec/prompt_lookup.cc
  PUBLIC winnow_comm winnow_model
  PRIVATE nlohmann_json::nlohmann_json Threads::Threads)
