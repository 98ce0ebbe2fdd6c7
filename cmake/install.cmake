# `cmake --install`, and CPack's .deb and tarball.

include(GNUInstallDirs)

# Only the tarball has libraries there. An RPATH, unlike a RUNPATH, also finds those that they need.
set_target_properties(winnow PROPERTIES INSTALL_RPATH "$ORIGIN/../lib/winnow")
target_link_options(winnow PRIVATE LINKER:--disable-new-dtags)

install(TARGETS winnow)
install(DIRECTORY models/tiny-glm-dsa DESTINATION ${CMAKE_INSTALL_DATADIR}/winnow/models)
install(FILES packaging/winnow.service DESTINATION ${CMAKE_INSTALL_DATADIR}/winnow)
install(FILES packaging/completions/winnow.bash RENAME winnow
  DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
install(FILES packaging/completions/_winnow DESTINATION ${CMAKE_INSTALL_DATADIR}/zsh/vendor-completions)
install(FILES packaging/completions/winnow.fish DESTINATION ${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d)
install(FILES /usr/share/doc/libjs-marked/copyright DESTINATION ${CMAKE_INSTALL_DOCDIR}/licenses/marked OPTIONAL)
install(DIRECTORY docs TYPE DOC)
install(FILES LICENSE README.md TYPE DOC)
install(FILES ${xgrammar_dir}/LICENSE ${xgrammar_dir}/NOTICE DESTINATION ${CMAKE_INSTALL_DOCDIR}/licenses/xgrammar)
if(cutlass_families)
  install(DIRECTORY ${PROJECT_BINARY_DIR}/licenses TYPE DOC)
endif()
install(CODE "set(program $<TARGET_FILE:winnow>)\nset(licenses ${CMAKE_INSTALL_DOCDIR}/licenses)"
  COMPONENT libraries EXCLUDE_FROM_ALL)
install(SCRIPT cmake/bundle_libraries.cmake COMPONENT libraries EXCLUDE_FROM_ALL)

set(CPACK_GENERATOR DEB TGZ)
set(CPACK_PACKAGE_CONTACT "The winnow maintainers")
set(CPACK_PACKAGE_VENDOR "The winnow maintainers")
set(CPACK_PACKAGE_DESCRIPTION "It takes the flags of vllm serve, and runs on NVIDIA GPUs and on CPUs.")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Server for sparse-attention language models")
set(CPACK_SYSTEM_NAME linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS ca-certificates)
if(WINNOW_CUDA)
  string(APPEND CPACK_DEBIAN_PACKAGE_RECOMMENDS ", libnccl2")
endif()
set(CPACK_PROJECT_CONFIG_FILE ${PROJECT_SOURCE_DIR}/cmake/cpack_generator.cmake)
include(CPack)
