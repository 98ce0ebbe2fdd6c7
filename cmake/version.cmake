# cmake -DOUTPUT=FILE.cc -DVERSION=X.Y.Z [-DCOMMIT=HASH] -P version.cmake, in the checkout, defines cli/version.h.

if(NOT COMMIT AND EXISTS .git)
  execute_process(COMMAND git rev-parse HEAD OUTPUT_VARIABLE COMMIT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(NOT COMMIT)
  set(COMMIT unknown)
endif()
string(SUBSTRING ${COMMIT} 0 12 COMMIT)

file(WRITE ${OUTPUT} "#include \"cli/version.h\"

const char* winnow::VersionAndCommit() { return \"${VERSION} (commit ${COMMIT})\"; }
")
