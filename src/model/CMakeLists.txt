find_package(Threads REQUIRED)

winnow_library(model
  SOURCES buffers.cc bytes_read.cc footprint.cc loading.cc model.cc shard.cc stage.cc weight_placer.cc weights.cc
  PUBLIC winnow_checkpoint winnow_comm winnow_device
  PRIVATE Threads::Threads)
