find_package(nlohmann_json REQUIRED)

winnow_test(model
  SOURCES dense_test.cc model_test.cc relatives_test.cc runner.cc stage_test.cc
  LIBRARIES winnow_model winnow_edited_checkpoint nlohmann_json::nlohmann_json)
