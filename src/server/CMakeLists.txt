find_package(Boost 1.81 CONFIG REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(Threads REQUIRED)
# Its CMake package would also ask for the web server and the client of the parts that we do not use.
find_library(PROMETHEUS_CORE prometheus-cpp-core REQUIRED)
find_file(MARKED_JS marked.min.js PATH_SUFFIXES share/javascript/marked REQUIRED)

set(page_files index.html page.css page.js api.js chat.js dom.js live.js markdown.js)
list(TRANSFORM page_files PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/web/)
add_custom_command(OUTPUT page_files.cc
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=page_files.cc "-DFILES=${page_files};${MARKED_JS}"
    -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${page_files} ${MARKED_JS} ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  VERBATIM)
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/page_files.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

winnow_library(server
  SOURCES
    api.cc metrics.cc request_fields.cc request_log.cc stats_log.cc tokenize.cc
    anthropic/messages.cc anthropic/messages_request.cc
    chat/chat_prompt.cc chat/chat_request.cc chat/content_parts.cc chat/plain_text.cc chat/reasoning_effort.cc
    generation/backlog.cc generation/choice.cc generation/generation.cc generation/generation_request.cc
    generation/served_model.cc generation/structured_output.cc generation/token_rules.cc generation/update_queue.cc
    http/access.cc http/server.cc http/tls.cc
    openai/chat_completions.cc openai/common.cc openai/completions.cc openai/responses.cc openai/responses_request.cc
    reply/block_writer.cc reply/outbox.cc reply/reply.cc
    web/page.cc web/status.cc ${CMAKE_CURRENT_BINARY_DIR}/page_files.cc
  PUBLIC winnow_engine winnow_grammar nlohmann_json::nlohmann_json
  PRIVATE winnow_curl Boost::headers OpenSSL::SSL Threads::Threads ${PROMETHEUS_CORE})
target_compile_definitions(winnow_server PUBLIC WINNOW_VERSION="${PROJECT_VERSION}")
