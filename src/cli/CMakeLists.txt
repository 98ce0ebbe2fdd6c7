find_package(CLI11 REQUIRED)
find_package(CURL 7.85 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(YAML REQUIRED IMPORTED_TARGET yaml-cpp) # Its CMake target has another name in each version.

add_executable(winnow
  arguments.cc bench_step.cc chat.cc command.cc compilation_config.cc console.cc generate.cc main.cc model_flags.cc
  model_source.cc plan.cc protocol_flags.cc serve.cc speculative_config.cc supervisor.cc values.cc verify.cc
  vllm_flags.cc bench_compare.cc bench_serve.cc eval_gsm8k.cc
  client/acceptance.cc client/figures.cc client/http_client.cc client/random_prompts.cc client/session.cc)
target_link_libraries(winnow PRIVATE winnow_locate winnow_server CLI11::CLI11 CURL::libcurl nlohmann_json::nlohmann_json
  PkgConfig::YAML)
set_target_properties(winnow PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
