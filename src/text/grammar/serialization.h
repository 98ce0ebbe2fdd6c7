#pragma once

#include <xgrammar/compiler.h>

#include <string>
#include <string_view>

// A compiled grammar's way from one helper to another. XGrammar's own is JSON, which repeats the whole automaton for
// each rule: 300 optional properties take 600 MB and 3 s.
namespace winnow::grammar {

void Serialize(const xgrammar::CompiledGrammar& compiled, std::string& bytes);
xgrammar::CompiledGrammar Deserialize(std::string_view bytes, const xgrammar::TokenizerInfo& tokens);

}  // namespace winnow::grammar
