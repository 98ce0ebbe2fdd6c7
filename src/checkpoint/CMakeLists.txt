find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8>=10.40)

winnow_library(checkpoint
  SOURCES
    checkpoint.cc config.cc layout.cc mapped_file.cc module_set.cc modules.cc quantization.cc rope.cc safetensors.cc
    stored_matrix.cc transpose.cc
  PUBLIC winnow_base
  PRIVATE PkgConfig::PCRE2 Threads::Threads)
# At -O2, GCC vectorises no loop of unknown length.
set_source_files_properties(stored_matrix.cc transpose.cc PROPERTIES COMPILE_OPTIONS -O3)

find_package(OpenSSL REQUIRED)

# Apart, so that only the command line depends on the network's libraries.
winnow_library(locate
  SOURCES locate.cc hub/blob.cc hub/cache.cc hub/download.cc hub/http.cc hub/remote.cc hub/settings.cc
  PRIVATE winnow_checkpoint winnow_curl OpenSSL::Crypto Threads::Threads)
