winnow_test(server SOURCES choice_test.cc LIBRARIES winnow_server)
