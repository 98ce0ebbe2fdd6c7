# nccl.h, for its types alone: the library is opened at run time. The CUDA toolkit lacks the header, so unless NCCL is
# installed it is taken from NVIDIA's wheel, once for all the build folders.

set(nccl_version 2.21.5)
set(nccl_sha256 8579076d30a8c24988834445f8d633c697d42397e92ffc3f63fa26766d25e0a0)

include(${CMAKE_CURRENT_LIST_DIR}/download.cmake)

find_path(WINNOW_NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} DOC "The folder of nccl.h")
if(NOT WINNOW_NCCL_INCLUDE_DIR)
  set(WINNOW_NCCL_INCLUDE_DIR ${PROJECT_SOURCE_DIR}/build-downloads/nccl-${nccl_version})
  winnow_download(${WINNOW_NCCL_INCLUDE_DIR}
    REQUIREMENT nvidia-nccl-cu12==${nccl_version} SHA256 ${nccl_sha256} KEEP nvidia/nccl/include
    ADVICE "install libnccl-dev, or set WINNOW_NCCL_INCLUDE_DIR to a folder that has nccl.h"
    PIP_OPTIONS --platform manylinux2014_x86_64)
endif()
