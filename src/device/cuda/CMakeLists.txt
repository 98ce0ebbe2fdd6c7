winnow_library(cuda SOURCES absent.cc PUBLIC winnow_base)
