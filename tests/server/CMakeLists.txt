winnow_test(server SOURCES generation/choice_test.cc LIBRARIES winnow_server)
