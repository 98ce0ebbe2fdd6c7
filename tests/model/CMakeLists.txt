find_package(nlohmann_json REQUIRED)

winnow_library(model_runner SOURCES runner.cc PUBLIC winnow_model winnow_test_support nlohmann_json::nlohmann_json)

winnow_test(model
  SOURCES
    context_parallel_test.cc dense_test.cc divided_rows_test.cc model_test.cc relatives_test.cc stage_test.cc
    ../support/shared_gpus.cc
  LIBRARIES winnow_model_runner winnow_edited_checkpoint)

add_executable(model_driver driver.cc)
target_link_libraries(model_driver PRIVATE winnow_model_runner)
set_target_properties(model_driver PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
foreach(target IN ITEMS winnow_model_runner model_driver)
  target_compile_options(${target} PRIVATE -O0)
endforeach()
