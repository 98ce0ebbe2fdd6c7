winnow_library(model SOURCES buffers.cc floor.cc model.cc stage.cc weights.cc PUBLIC winnow_checkpoint winnow_device)
