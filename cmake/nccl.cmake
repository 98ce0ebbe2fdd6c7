# nccl.h, for its types alone: the library is opened at run time. The CUDA toolkit lacks the header, so unless NCCL is
# installed it is taken from NVIDIA's wheel, once for all the build folders.

set(nccl_version 2.21.5)
set(nccl_sha256 8579076d30a8c24988834445f8d633c697d42397e92ffc3f63fa26766d25e0a0)

function(winnow_fetch_nccl_header downloads folder)
  file(LOCK ${downloads} DIRECTORY GUARD FUNCTION)
  if(EXISTS ${folder})
    return()
  endif()
  message(STATUS "Downloading the header of NCCL ${nccl_version}")
  set(partial ${downloads}/partial)
  file(WRITE ${partial}/requirement.txt "nvidia-nccl-cu12==${nccl_version} --hash=sha256:${nccl_sha256}\n")
  execute_process(
    COMMAND python3 -m pip download -q --disable-pip-version-check --no-deps --platform manylinux2014_x86_64
      -r requirement.txt
    WORKING_DIRECTORY ${partial} RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "pip could not download nccl.h. Without a network, install libnccl-dev, or set "
                        "WINNOW_NCCL_INCLUDE_DIR to a folder that has the header.")
  endif()
  file(GLOB wheel ${partial}/*.whl)
  file(ARCHIVE_EXTRACT INPUT ${wheel} DESTINATION ${partial} PATTERNS nvidia/nccl/include/nccl.h)
  file(RENAME ${partial}/nvidia/nccl/include ${folder})
  file(REMOVE_RECURSE ${partial})
endfunction()

find_path(WINNOW_NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} DOC "The folder of nccl.h")
if(NOT WINNOW_NCCL_INCLUDE_DIR)
  set(WINNOW_NCCL_INCLUDE_DIR ${PROJECT_SOURCE_DIR}/build-downloads/nccl-${nccl_version})
  winnow_fetch_nccl_header(${PROJECT_SOURCE_DIR}/build-downloads ${WINNOW_NCCL_INCLUDE_DIR})
endif()
