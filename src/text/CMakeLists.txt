find_package(nlohmann_json REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8>=10.40)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)

winnow_library(text
  SOURCES
    added_tokens.cc bpe.cc chat_template.cc detokenizer.cc splitter.cc stop_matcher.cc tokenizer.cc tokenizer_file.cc
    unicode.cc
    jinja/budget.cc jinja/expression_parser.cc jinja/filters.cc jinja/functions.cc jinja/interpreter.cc jinja/lexer.cc
    jinja/loop.cc jinja/methods.cc jinja/operators.cc jinja/parser.cc jinja/predicates.cc jinja/printing.cc
    jinja/strings.cc jinja/value.cc
    reply/call_reader.cc reply/json_call_reader.cc reply/parser.cc reply/tag_scanner.cc reply/tagged_call_reader.cc
    reply/tools.cc
  PUBLIC winnow_base nlohmann_json::nlohmann_json
  PRIVATE PkgConfig::PCRE2 PkgConfig::UTF8PROC)

# Apart, so that only the server waits for XGrammar to compile.
winnow_library(grammar
  SOURCES
    grammar/compiler.cc grammar/helper.cc grammar/helper_main.cc grammar/matcher.cc grammar/protocol.cc
    grammar/serialization.cc
    reply/argument_structure.cc reply/structure.cc
    schema/conjunction.cc schema/known_patterns.cc schema/normalize.cc schema/pattern.cc schema/pattern_parser.cc
    schema/scalars.cc
  PUBLIC winnow_text
  PRIVATE xgrammar)
# Only these use XGrammar. The first gives it its logging functions, which grammar_test replaces.
set_source_files_properties(grammar/helper_main.cc grammar/serialization.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
