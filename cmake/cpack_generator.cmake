# CPack reads this once for each generator. A .deb depends on its system's libraries, and a tarball brings them.
if(CPACK_GENERATOR STREQUAL "TGZ")
  list(GET CPACK_INSTALL_CMAKE_PROJECTS 0 build_dir)
  list(APPEND CPACK_INSTALL_CMAKE_PROJECTS ${build_dir} winnow libraries /)
endif()
