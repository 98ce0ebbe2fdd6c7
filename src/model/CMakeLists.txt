find_package(Threads REQUIRED)

winnow_library(model
  SOURCES
    activations.cc bytes_read.cc footprint.cc layout.cc loading.cc model.cc shard.cc size_check.cc stage.cc
    weight_placer.cc
    layers/decoder_layer.cc layers/dense_ffn.cc layers/gqa.cc layers/hyper_connection.cc layers/kda.cc
    layers/mla.cc layers/moe.cc layers/sparse_attention.cc
  PUBLIC winnow_checkpoint winnow_comm winnow_device
  PRIVATE Threads::Threads)
