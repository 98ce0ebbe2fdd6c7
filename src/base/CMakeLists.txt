find_package(fmt REQUIRED)
find_package(spdlog REQUIRED)

winnow_library(base SOURCES error.cc file.cc log.cc progress.cc PUBLIC fmt::fmt PRIVATE spdlog::spdlog)
