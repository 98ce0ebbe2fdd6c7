# XGrammar, which no distribution packages. Its source archive is fetched once, for all the build folders.

set(WINNOW_XGRAMMAR_DIR "" CACHE PATH "XGrammar's unpacked source, in place of a download")
set(xgrammar_version 0.2.9)
set(xgrammar_sha256 87b466bca2475e29bb0323abc62c6c33cbcbcff47e5fb800a3e2099ac9620b90)

include(${CMAKE_CURRENT_LIST_DIR}/download.cmake)

set(xgrammar_dir ${WINNOW_XGRAMMAR_DIR})
if(NOT xgrammar_dir)
  set(xgrammar_dir ${PROJECT_SOURCE_DIR}/build-downloads/xgrammar-${xgrammar_version})
  winnow_download(${xgrammar_dir}
    REQUIREMENT xgrammar==${xgrammar_version} SHA256 ${xgrammar_sha256} KEEP xgrammar-${xgrammar_version}
    ADVICE "unpack xgrammar-${xgrammar_version}.tar.gz into build-downloads, or set WINNOW_XGRAMMAR_DIR"
    PIP_OPTIONS --no-binary xgrammar)
endif()

file(GLOB xgrammar_sources ${xgrammar_dir}/cpp/*.cc ${xgrammar_dir}/cpp/converter_ext/*.cc)
include(cmake/xgrammar_patches.cmake)
add_library(xgrammar STATIC ${xgrammar_sources} ${xgrammar_dir}/cpp/support/recursion_guard.cc)
target_include_directories(xgrammar SYSTEM
  PUBLIC ${xgrammar_dir}/include ${xgrammar_dir}/3rdparty/dlpack/include ${xgrammar_dir}/3rdparty/picojson
    ${xgrammar_dir}/cpp) # text/grammar/serialization.cc needs its private headers.
# It logs and throws through two functions of text/grammar/helper_main.cc.
target_compile_definitions(xgrammar PUBLIC XGRAMMAR_LOG_CUSTOMIZE=1)
target_compile_options(xgrammar PRIVATE -w)
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17 COMPILE_WARNING_AS_ERROR OFF)

# The time goes into matching tokens. What only reads a grammar takes longer to optimise than it will ever run.
list(FILTER xgrammar_sources INCLUDE REGEX "(_converter|converter_ext/[a-z0-9_]*|_parser|_printer|structural_tag)\\.cc$")
list(FILTER xgrammar_sources EXCLUDE REGEX "/earley_parser\\.cc$")
set_source_files_properties(${xgrammar_sources} PROPERTIES COMPILE_OPTIONS $<IF:$<CXX_COMPILER_ID:GNU>,-Og,-O0>)
