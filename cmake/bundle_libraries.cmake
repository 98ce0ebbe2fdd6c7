# Installs the libraries of `program`, and their terms under `licenses`. The C and C++ runtimes are left to the system.

file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${program} RESOLVED_DEPENDENCIES_VAR libraries
  PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|dl|gcc_s|m|pthread|resolv|rt|stdc\\+\\+)\\.so")

foreach(library IN LISTS libraries)
  file(REAL_PATH ${library} real)
  cmake_path(GET library FILENAME name)
  cmake_path(GET real FILENAME real_name)
  file(INSTALL ${real} DESTINATION ${CMAKE_INSTALL_PREFIX}/lib/winnow RENAME ${name})

  execute_process(COMMAND dpkg-query --search */${real_name} OUTPUT_VARIABLE owner ERROR_QUIET)
  string(REGEX MATCH "^[^:]+" owner "${owner}")
  if(EXISTS /usr/share/doc/${owner}/copyright)
    file(REAL_PATH /usr/share/doc/${owner}/copyright terms)
    file(INSTALL ${terms} DESTINATION ${CMAKE_INSTALL_PREFIX}/${licenses}/${owner})
  else()
    message(WARNING "No licence was found for ${name}. Add it before you distribute the tarball.")
  endif()
endforeach()
