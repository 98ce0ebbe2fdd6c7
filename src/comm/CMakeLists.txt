winnow_library(comm SOURCES host_link.cc PUBLIC winnow_device)
