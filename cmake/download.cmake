include_guard()

# Makes `folder` from a package that pip fetches, unless it exists. All the build folders share it.
#
# winnow_download(FOLDER REQUIREMENT ... SHA256 ... KEEP ... ADVICE ... PIP_OPTIONS ...) keeps the folder KEEP of the
# archive. ADVICE says what to do without a network.
function(winnow_download folder)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "REQUIREMENT;SHA256;KEEP;ADVICE" "PIP_OPTIONS")
  cmake_path(GET folder PARENT_PATH downloads)
  file(LOCK ${downloads} DIRECTORY GUARD FUNCTION)
  if(EXISTS ${folder})
    return()
  endif()
  message(STATUS "Downloading ${arg_REQUIREMENT}")
  set(partial ${downloads}/partial)
  file(REMOVE_RECURSE ${partial})
  file(WRITE ${partial}/requirement.txt "${arg_REQUIREMENT} --hash=sha256:${arg_SHA256}\n")
  execute_process(
    COMMAND python3 -m pip download -q --disable-pip-version-check --no-deps ${arg_PIP_OPTIONS} -r requirement.txt
    WORKING_DIRECTORY ${partial} RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "pip could not download ${arg_REQUIREMENT}. Without a network, ${arg_ADVICE}.")
  endif()
  file(GLOB archive ${partial}/*.tar.gz ${partial}/*.whl)
  file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${partial} PATTERNS ${arg_KEEP})
  file(RENAME ${partial}/${arg_KEEP} ${folder})
  file(REMOVE_RECURSE ${partial})
endfunction()
