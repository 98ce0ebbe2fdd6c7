# winnow_library(NAME SOURCES ... [PUBLIC ...] [PRIVATE ...]) makes the static library winnow_NAME.
function(winnow_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;PUBLIC;PRIVATE")
  add_library(winnow_${name} STATIC ${arg_SOURCES})
  target_include_directories(winnow_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(winnow_${name} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
endfunction()

# winnow_test(NAME SOURCES ... LIBRARIES ...) makes the GoogleTest program NAME_test and registers it with CTest.
function(winnow_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name}_test ${arg_SOURCES})
  target_link_libraries(${name}_test PRIVATE ${arg_LIBRARIES} winnow_test_support GTest::gmock GTest::gtest_main)
  target_compile_options(${name}_test PRIVATE -O0) # Tests take longer to optimise than to run.
  set_target_properties(${name}_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_test(NAME ${name} COMMAND ${name}_test WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endfunction()
