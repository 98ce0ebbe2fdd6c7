# Compilers and their flags.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${WINNOW_WERROR})
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
# CI's unity builds compile each target as one file, so no two files of a target may have the same private name.
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
if(CMAKE_UNITY_BUILD)
  add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>) # It takes included sources for headers.
endif()

# A row's result must not depend on which loop computed it, so only the code decides what is fused into an FMA.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-ffp-contract=off>")
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wno-array-bounds>) # It warns falsely inside fmt 9.
endif()

if(WINNOW_CUDA)
  if(WINNOW_ALL_GPUS)
    # Older CMakes cannot name a family of architectures. The PTX is for GPUs that are yet to come.
    set(CMAKE_CUDA_ARCHITECTURES 90-virtual)
    foreach(gpu IN ITEMS 80 86 89 90a 100f 120f)
      add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:--generate-code=arch=compute_${gpu}$<COMMA>code=sm_${gpu}>)
    endforeach()
  elseif(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES native)
  endif()
  enable_language(CUDA)
  # For a project that requires 3.25, Debian 12's CMake marks nvToolsExt as deprecated, and fails if CUDA lacks it.
  block()
    set(CMAKE_MINIMUM_REQUIRED_VERSION 3.24)
    find_package(CUDAToolkit REQUIRED)
  endblock()
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20) # Debian 12's CMake 3.25.1 does not know nvcc's flag.
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_STANDARD_REQUIRED ON)
  set(CMAKE_CUDA_FLAGS_RELEASE "-O2")
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--fmad=false>")
endif()

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()
