find_package(fmt REQUIRED)
find_package(spdlog REQUIRED)
find_package(Threads REQUIRED)

winnow_library(base SOURCES error.cc file.cc log.cc progress.cc task_pool.cc
  PUBLIC fmt::fmt PRIVATE spdlog::spdlog Threads::Threads)
