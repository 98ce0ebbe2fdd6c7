# cmake -DOUTPUT=FILE.cc -DFILES=LIST -P embed.cmake defines PageFiles() of server/web/page.h.

foreach(file IN LISTS FILES)
  cmake_path(GET file FILENAME name)
  string(REPLACE ".min" "" name ${name})
  file(READ ${file} bytes HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" bytes "${bytes}")
  string(APPEND entries "    {\"${name}\", \"${bytes}\"},\n")
endforeach()

file(WRITE ${OUTPUT} "#include \"server/web/page.h\"

std::span<const winnow::EmbeddedFile> winnow::PageFiles() {
  static constexpr EmbeddedFile kFiles[] = {
${entries}  };
  return kFiles;
}
")
