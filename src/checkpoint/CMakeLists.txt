find_package(nlohmann_json REQUIRED)

winnow_library(checkpoint
  SOURCES checkpoint.cc config.cc json_object.cc modules.cc quantization.cc rope.cc safetensors.cc
  PUBLIC winnow_base
  PRIVATE nlohmann_json::nlohmann_json)

find_package(CURL 7.85 REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(Threads REQUIRED)

# Apart, so that only the command line depends on the network's libraries.
winnow_library(locate
  SOURCES locate.cc hub/blob.cc hub/cache.cc hub/download.cc hub/http.cc hub/progress.cc hub/remote.cc hub/settings.cc
  PRIVATE winnow_checkpoint CURL::libcurl OpenSSL::Crypto Threads::Threads)
