# CUTLASS, whose headers hold Blackwell's GEMMs. They are taken from NVIDIA's wheel, once for all the build folders.

include_guard()
include(${CMAKE_CURRENT_LIST_DIR}/download.cmake)

set(WINNOW_CUTLASS_DIR "" CACHE PATH "The include folder of CUTLASS 4.2, in place of a download")

# The families of Blackwell that this build is for.
set(cutlass_families)
if(WINNOW_CUDA)
  string(REPLACE native "${CMAKE_CUDA_ARCHITECTURES_NATIVE}" wanted_architectures "${CMAKE_CUDA_ARCHITECTURES}")
  foreach(major IN ITEMS 10 12)
    if(WINNOW_ALL_GPUS OR WINNOW_ALL_CUTLASS OR wanted_architectures MATCHES "(^|;)(${major}[0-9]|all)")
      list(APPEND cutlass_families ${major}0)
    endif()
  endforeach()
  if(cutlass_families AND CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.9)
    message(WARNING "Blackwell's own GEMMs need CUDA 12.9, so this build will prefill with the slower portable ones.")
    set(cutlass_families)
  endif()
endif()

# winnow_cutlass(TARGET SOURCE ARCHITECTURE) adds a file of CUTLASS kernels to a target, for that one architecture.
function(winnow_cutlass target source architecture)
  set(version 4.2.0.0)
  set(folder ${WINNOW_CUTLASS_DIR})
  if(NOT folder)
    set(folder ${PROJECT_SOURCE_DIR}/build-downloads/cutlass-${version})
    winnow_download(${folder}
      REQUIREMENT nvidia-cutlass==${version}
      SHA256 f9599ada45c7bcb6bf53f7d3f0a7d154183e53451c01bfa59eecd37dd4a693f6
      KEEP cutlass_library/source/include
      ADVICE "set WINNOW_CUTLASS_DIR to the include folder of CUTLASS 4.2")
  endif()
  set(objects cutlass_sm${architecture})
  add_library(${objects} OBJECT ${source})
  get_target_property(options ${objects} COMPILE_OPTIONS)
  list(FILTER options EXCLUDE REGEX generate-code)
  list(APPEND options --generate-code=arch=compute_${architecture},code=sm_${architecture})
  set_target_properties(${objects} PROPERTIES CUDA_ARCHITECTURES OFF COMPILE_OPTIONS "${options}")
  target_compile_definitions(${objects} PRIVATE NDEBUG)
  target_include_directories(${objects} SYSTEM PRIVATE ${folder})
  target_link_libraries(${objects} PRIVATE winnow_base)
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:${objects}>)
  string(REGEX MATCH "^[0-9]+" number ${architecture})
  target_compile_definitions(${target} PRIVATE WINNOW_CUTLASS_SM${number})

  # Each header starts with the licence.
  file(READ ${folder}/cutlass/version.h header)
  string(REGEX MATCH "Copyright.*DAMAGE\\." license "${header}")
  string(REGEX REPLACE "\n \\* ?" "\n" license "${license}")
  file(WRITE ${PROJECT_BINARY_DIR}/licenses/cutlass/LICENSE "${license}\n")
endfunction()
