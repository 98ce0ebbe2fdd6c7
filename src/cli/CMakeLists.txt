find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(YAML REQUIRED IMPORTED_TARGET yaml-cpp) # Its CMake target has another name in each version.
pkg_check_modules(EDIT REQUIRED IMPORTED_TARGET libedit)

# The log of HEAD grows with each commit and checkout.
set(WINNOW_COMMIT "" CACHE STRING "The commit for --version, where the sources are no git checkout")
execute_process(COMMAND git rev-parse --path-format=absolute --git-path logs/HEAD
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE head_log OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT EXISTS "${head_log}")
  unset(head_log)
endif()
add_custom_command(OUTPUT version.cc
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=${CMAKE_CURRENT_BINARY_DIR}/version.cc -DVERSION=${PROJECT_VERSION}
    -DCOMMIT=${WINNOW_COMMIT} -P cmake/version.cmake
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
  DEPENDS ${PROJECT_SOURCE_DIR}/cmake/version.cmake ${head_log})
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/version.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

winnow_library(cli_parsers
  SOURCES client/chat_stream.cc flags/arguments.cc flags/gpus.cc flags/suggestions.cc flags/values.cc
  PUBLIC winnow_engine winnow_text
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::YAML)

add_executable(winnow
  command.cc main.cc ${CMAKE_CURRENT_BINARY_DIR}/version.cc
  client/acceptance.cc client/figures.cc client/http_client.cc client/random_prompts.cc client/remote_chat.cc
  client/session.cc
  commands/bench_compare.cc commands/bench_serve.cc commands/bench_step.cc commands/chat.cc commands/console.cc
  commands/doctor.cc commands/eval_gsm8k.cc commands/generate.cc commands/plan.cc commands/serve.cc
  commands/supervisor.cc commands/verify.cc
  flags/compilation_config.cc flags/kv_cache_flags.cc flags/model_flags.cc flags/model_source.cc
  flags/protocol_flags.cc flags/speculative_config.cc flags/vllm_flags.cc
  terminal/answer_printer.cc terminal/line_editor.cc
)
target_link_libraries(winnow PRIVATE winnow_cli_parsers winnow_locate winnow_server CLI11::CLI11 winnow_curl
  nlohmann_json::nlohmann_json PkgConfig::EDIT)
set_target_properties(winnow PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
