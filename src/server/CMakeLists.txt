find_package(Boost 1.81 CONFIG REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(Threads REQUIRED)
# Its CMake package would also ask for the web server and the client of the parts that we do not use.
find_library(PROMETHEUS_CORE prometheus-cpp-core REQUIRED)

winnow_library(server
  SOURCES
    access.cc api.cc backlog.cc block_writer.cc chat_completions.cc chat_prompt.cc chat_request.cc choice.cc
    completions.cc content_parts.cc generation.cc generation_request.cc http.cc json.cc mailbox.cc messages.cc
    messages_request.cc metrics.cc openai.cc outbox.cc plain_text.cc reasoning_effort.cc reply.cc responses.cc
    responses_request.cc served_model.cc structured_output.cc token_rules.cc tokenize.cc
  PUBLIC winnow_engine winnow_grammar nlohmann_json::nlohmann_json
  PRIVATE Boost::headers Threads::Threads ${PROMETHEUS_CORE})
target_compile_definitions(winnow_server PUBLIC WINNOW_VERSION="${PROJECT_VERSION}")
