winnow_test(base SOURCES base_test.cc LIBRARIES winnow_base)
