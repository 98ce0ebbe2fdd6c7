winnow_library(test_support SOURCES logprobs.cc PUBLIC winnow_base GTest::gtest)
target_include_directories(winnow_test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
