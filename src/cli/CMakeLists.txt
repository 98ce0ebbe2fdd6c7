find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

add_executable(winnow
  bench_step.cc chat.cc command.cc console.cc generate.cc main.cc model_flags.cc model_source.cc plan.cc
  serve.cc speculative_config.cc values.cc)
target_link_libraries(winnow PRIVATE winnow_locate winnow_server CLI11::CLI11 nlohmann_json::nlohmann_json)
set_target_properties(winnow PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
