winnow_test(text SOURCES budget_test.cc text_test.cc LIBRARIES winnow_text)

add_executable(text_driver driver.cc)
target_link_libraries(text_driver PRIVATE winnow_text)
target_compile_options(text_driver PRIVATE -O0)
set_target_properties(text_driver PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
winnow_test(grammar SOURCES grammar_test.cc LIBRARIES winnow_grammar xgrammar)
