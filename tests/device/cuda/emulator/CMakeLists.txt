find_package(Boost 1.81 CONFIG REQUIRED)

winnow_library(emulator SOURCES machine.cc memory.cc streams.cc threads.cc PRIVATE Boost::headers)
target_include_directories(winnow_emulator PUBLIC .)

# Programs find this in place of the real NCCL, and it calls back into them.
add_library(emulated_nccl MODULE nccl.cc)
target_include_directories(emulated_nccl PRIVATE . ${PROJECT_SOURCE_DIR}/src)
set_target_properties(emulated_nccl PROPERTIES OUTPUT_NAME nccl SUFFIX .so.2)
add_dependencies(winnow_emulator emulated_nccl)
target_link_options(winnow_emulator INTERFACE -rdynamic LINKER:--disable-new-dtags,-rpath,${CMAKE_CURRENT_BINARY_DIR})

# Compiles a target's kernels as C++, against this folder's headers in place of the toolkit's and of ptx.cuh.
function(emulate_cuda target)
  find_package(Boost 1.81 CONFIG REQUIRED COMPONENTS context)
  target_link_libraries(${target} PRIVATE winnow_emulator Boost::context)
  target_include_directories(${target} BEFORE PRIVATE ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  get_target_property(kernels ${target} SOURCES)
  list(FILTER kernels INCLUDE REGEX "[.]cu$")
  # nvcc gives the warnings. A misaligned access stops a GPU, and so it does here.
  set_source_files_properties(${kernels} PROPERTIES
    LANGUAGE CXX
    COMPILE_OPTIONS "-w;-fno-strict-aliasing;-fsanitize=alignment;-fsanitize-undefined-trap-on-error;-include;builtins.h")
endfunction()
