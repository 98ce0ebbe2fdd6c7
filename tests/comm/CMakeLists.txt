winnow_test(comm SOURCES link_test.cc LIBRARIES winnow_comm)
