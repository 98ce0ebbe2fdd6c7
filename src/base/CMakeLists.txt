find_package(fmt REQUIRED)
find_package(spdlog REQUIRED)

winnow_library(base SOURCES error.cc file.cc log.cc PUBLIC fmt::fmt PRIVATE spdlog::spdlog)
