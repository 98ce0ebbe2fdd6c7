find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(YAML REQUIRED IMPORTED_TARGET yaml-cpp) # Its CMake target has another name in each version.

add_executable(winnow
  arguments.cc bench_step.cc chat.cc command.cc console.cc generate.cc main.cc model_flags.cc model_source.cc
  plan.cc protocol_flags.cc serve.cc speculative_config.cc values.cc)
target_link_libraries(winnow PRIVATE winnow_locate winnow_server CLI11::CLI11 nlohmann_json::nlohmann_json
  PkgConfig::YAML)
set_target_properties(winnow PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
