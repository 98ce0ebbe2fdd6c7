find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(spdlog REQUIRED)
find_package(Threads REQUIRED)

winnow_library(base SOURCES affinity.cc error.cc file.cc json.cc log.cc process.cc progress.cc task_pool.cc
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json PRIVATE spdlog::spdlog Threads::Threads)

# Apart, so that the engine does not depend on libcurl.
find_package(CURL 7.85 REQUIRED)
winnow_library(curl SOURCES curl.cc PUBLIC winnow_base CURL::libcurl)
