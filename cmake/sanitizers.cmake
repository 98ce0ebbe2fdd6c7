# WINNOW_SANITIZE: one build under AddressSanitizer and UndefinedBehaviorSanitizer, for the tests and the fuzzers.
# Instrumented code is slow to compile, so only what they spend their time in is optimised.

if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang" OR NOT WINNOW_TESTS)
  message(FATAL_ERROR "WINNOW_SANITIZE needs WINNOW_TESTS, and Clang, which brings libFuzzer")
endif()

set(fuzzed winnow_checkpoint winnow_text winnow_server wire_fuzz) # The last holds all of comm/wire.h.
set(optimized device_references winnow_base winnow_cpu winnow_cuda_dispatch winnow_model winnow_engine ${fuzzed})

# Every finding ends the program. Only libstdc++ can see a view or a vector overrun within its allocation.
# The precompiled headers serve every level of optimisation, which Clang would refuse. It also flags a call inside
# libstdc++ 12's own stable_sort.
set(sanitize -fsanitize=address,undefined)
set(flags ${sanitize} -fno-sanitize-recover=all -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS
  "SHELL:-Xclang -fno-validate-pch" -Wno-deprecated-declarations)

# Parsing these for each file would take a third of the time.
set(headers
  <algorithm> <chrono> <condition_variable> <deque> <filesystem> <fstream> <functional> <future> <random> <ranges>
  <set> <span> <variant> <fmt/format.h> <nlohmann/json.hpp>)
file(CONFIGURE OUTPUT empty.cc CONTENT "")
foreach(target IN ITEMS source_headers test_headers)
  add_library(${target} OBJECT ${PROJECT_BINARY_DIR}/empty.cc)
  target_compile_options(${target} PRIVATE ${flags})
  target_precompile_headers(${target} PRIVATE ${headers})
endforeach()
target_precompile_headers(test_headers PRIVATE <gmock/gmock.h>)
target_link_libraries(test_headers PRIVATE GTest::gmock)

function(winnow_sanitize folder)
  get_directory_property(targets DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
  list(REMOVE_ITEM targets fuzz_main) # It has no sources.
  foreach(target IN LISTS targets)
    target_compile_options(${target} PRIVATE ${flags} -O0)
    target_link_options(${target} PRIVATE ${sanitize})
    if(target IN_LIST optimized)
      target_compile_options(${target} PRIVATE -O1)
    endif()
    if(target IN_LIST fuzzed)
      target_compile_options(${target} PRIVATE -fsanitize=fuzzer-no-link)
    endif()
    if(target MATCHES "_(test|references)$")
      target_precompile_headers(${target} REUSE_FROM test_headers)
    else()
      target_precompile_headers(${target} REUSE_FROM source_headers)
    endif()
  endforeach()
  get_directory_property(inner DIRECTORY ${folder} SUBDIRECTORIES)
  foreach(each IN LISTS inner)
    winnow_sanitize(${each})
  endforeach()
endfunction()

# XGrammar, in the top folder, is not ours and is not instrumented.
get_directory_property(folders SUBDIRECTORIES)
list(FILTER folders EXCLUDE REGEX "/emulator$")
foreach(folder IN LISTS folders)
  winnow_sanitize(${folder})
endforeach()

# The SIMD kernels have only their addresses checked: the other checks keep vectors out of registers, and make every
# test of a model several times slower.
file(GLOB kernels src/device/cpu/*_kernels.cc)
set_property(SOURCE ${kernels} TARGET_DIRECTORY winnow_cpu APPEND PROPERTY COMPILE_OPTIONS
  -O2 -fno-sanitize=undefined -fno-sanitize-address-use-after-scope)
# No fuzzer reaches Boost.Beast, which is the slowest to compile.
set_property(SOURCE src/server/http/server.cc TARGET_DIRECTORY winnow_server APPEND PROPERTY COMPILE_OPTIONS
  -O0 -fno-sanitize=fuzzer-no-link)
# Unoptimised, CLI11 adds a third of a second to every start.
set_property(SOURCE src/cli/command.cc TARGET_DIRECTORY winnow APPEND PROPERTY COMPILE_OPTIONS
  -O1 -fno-sanitize=undefined)
