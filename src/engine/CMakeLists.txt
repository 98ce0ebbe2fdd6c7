find_package(Threads REQUIRED)

winnow_library(engine
  SOURCES
    engine.cc memory_plan.cc partition.cc planner.cc remedies.cc scheduler.cc sequence.cc step_benchmark.cc
    step_tables.cc validation.cc worker.cc
  PUBLIC winnow_model
  PRIVATE Threads::Threads)
