find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(YAML REQUIRED IMPORTED_TARGET yaml-cpp) # Its CMake target has another name in each version.

add_executable(winnow
  command.cc main.cc
  client/acceptance.cc client/figures.cc client/http_client.cc client/random_prompts.cc client/session.cc
  commands/bench_compare.cc commands/bench_serve.cc commands/bench_step.cc commands/chat.cc commands/console.cc
  commands/doctor.cc commands/eval_gsm8k.cc commands/generate.cc commands/plan.cc commands/serve.cc
  commands/supervisor.cc commands/verify.cc
  flags/arguments.cc flags/compilation_config.cc flags/kv_cache_flags.cc flags/model_flags.cc flags/model_source.cc
  flags/protocol_flags.cc flags/speculative_config.cc flags/values.cc flags/vllm_flags.cc
)
target_link_libraries(winnow PRIVATE winnow_locate winnow_server CLI11::CLI11 winnow_curl nlohmann_json::nlohmann_json
  PkgConfig::YAML)
set_target_properties(winnow PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
