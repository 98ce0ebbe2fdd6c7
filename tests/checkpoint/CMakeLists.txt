find_package(nlohmann_json REQUIRED)

winnow_library(edited_checkpoint
  SOURCES edited_checkpoint.cc
  PUBLIC winnow_checkpoint winnow_test_support
  PRIVATE nlohmann_json::nlohmann_json)

winnow_test(checkpoint
  SOURCES checkpoint_test.cc config_test.cc format_test.cc quantization_test.cc
  LIBRARIES winnow_edited_checkpoint nlohmann_json::nlohmann_json)
