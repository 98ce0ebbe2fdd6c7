find_package(nlohmann_json REQUIRED)

winnow_library(checkpoint
  SOURCES checkpoint.cc config.cc json_object.cc modules.cc rope.cc safetensors.cc
  PUBLIC winnow_base
  PRIVATE nlohmann_json::nlohmann_json)
