# XGrammar has a fast path for a bounded run of one class of characters. Any other run tries the whole vocabulary for
# each mask, which takes over 100 ms with 150,000 tokens. But a JSON string's characters include escapes, and a GLM
# value's include the "<" that also ends it. These patches let the fast path take both.

# Compiles a copy of FILE in its place. The other arguments are pairs: some text, and what replaces it.
function(winnow_patch_xgrammar file)
  file(READ ${xgrammar_dir}/cpp/${file} source)
  math(EXPR last "${ARGC} - 1")
  foreach(new RANGE 2 ${last} 2)
    math(EXPR old "${new} - 1")
    string(FIND "${source}" "${ARGV${old}}" found)
    if(found EQUAL -1)
      message(FATAL_ERROR "${xgrammar_dir} is not XGrammar ${xgrammar_version}: ${file} lacks `${ARGV${old}}`")
    endif()
    string(REPLACE "${ARGV${old}}" "${ARGV${new}}" source "${source}")
  endforeach()
  set(copy ${PROJECT_BINARY_DIR}/xgrammar/${file})
  file(WRITE ${copy}.new "${source}")
  file(COPY_FILE ${copy}.new ${copy} ONLY_IF_DIFFERENT)
  list(REMOVE_ITEM xgrammar_sources ${xgrammar_dir}/cpp/${file})
  set(xgrammar_sources ${xgrammar_sources} ${copy} PARENT_SCOPE)
endfunction()

# A pattern with this comment is for a string's JSON text, with its quotes and escapes. See Pattern::ForJsonString.
winnow_patch_xgrammar(json_schema_converter.cc
  "// Check for pattern\n" [[
  if (spec.pattern && spec.pattern->rfind("(?#json)", 0) == 0) return builder_.AddRegex(spec.pattern->substr(8), false);
  ]])

# Each unrolled repetition costs a pass over the vocabulary, so count all but the shortest runs.
winnow_patch_xgrammar(fsm_builder.cc "kLargeRepeatThreshold = 128" "kLargeRepeatThreshold = 8")

# The parser assumes that a state which counts has no other edge, but simplifying an automaton could give it some.
winnow_patch_xgrammar(fsm.cc
  "// a --> epsilon --> b, and b doesn't have other inward edges.\n" [[
  for (int i = 0; i < NumStates(); i++) {
    if (!fsm_->GetEdges(i).empty() && fsm_->GetEdges(i)[0].IsRepeatRef()) in_degree[equiv_node[i] ] = -1;
  }
  ]]
  "// Check if the edges from previous_state to i and sibling are the same.\n" [[
  const auto counts = [&](int state) {
    return outgoing_edges[state].size() > 0 && outgoing_edges[state][0].min == FSMEdge::EdgeType::kRepeatRef;
  };
  if (counts(i) || counts(sibling)) continue;
  ]])

# The path needs only a deterministic automaton, which it checks. A token in which the run could end is left to the parser.
winnow_patch_xgrammar(compiled_grammar.cc
  "body.type != Grammar::Impl::GrammarExprType::kCharacterClass || " ""
  "(bytes & *first_bytes[body_rule_id]).any()" "false"
  "if (next_state == -1) {" [[
    if (next_state != -1 && i > 0 && state == fsm.GetStart() && follow_bytes.under_any[byte]) {
      return {RepetitionTokenClass::kUndecided};
    }
    if (next_state == -1) {]])
