find_package(Threads REQUIRED)

winnow_library(engine
  SOURCES
    chain_masks.cc engine.cc graph_sizes.cc hosts.cc memory_plan.cc one_rank.cc page_pool.cc partition.cc pipeline.cc
    pipeline_stage.cc planner.cc ranks.cc referee.cc remedies.cc scheduler.cc sequence.cc speculation.cc
    startup_log.cc step_benchmark.cc step_tables.cc team.cc validation.cc verification.cc worker.cc
  PUBLIC winnow_comm winnow_model
  PRIVATE Threads::Threads)
