// An input is a line of settings, a reply and, as a second part, the schema of the tool `f`.

#include <nlohmann/json.hpp>

#include <string>
#include <vector>

#include "fuzz/target.h"
#include "support/files.h"
#include "text/reply/parser.h"
#include "text/unicode.h"

namespace winnow::test {
namespace {

using Json = nlohmann::ordered_json;

// Each is a letter.
struct Settings {
  bool Has(char letter) const { return letters.find(letter) != std::string_view::npos; }
  std::string_view letters;
};

ReplySyntax MakeSyntax(Settings settings, std::string_view schema) {
  ReplySyntax syntax{
      .reasoning = settings.Has('r'), .spelled_tags = settings.Has('s'), .verbatim_content = settings.Has('v')};
  if (settings.Has('g')) syntax.calls = kGlmCalls;
  if (settings.Has('d')) syntax.calls = kDsmlCalls;
  if (settings.Has('j')) syntax.calls = kJsonCalls;
  if (settings.Has('0') || settings.Has('1')) syntax.max_calls = settings.Has('0') ? 0 : 1;
  const Json parameters = Json::parse(schema, nullptr, /*allow_exceptions=*/false);
  syntax.tools.Add("f", parameters.is_discarded() ? nullptr : &parameters, /*enforced=*/settings.Has('e'));
  return syntax;
}

struct Reply {
  std::vector<ReplyPart> parts;
  bool whole_calls = false;

  bool operator==(const Reply&) const = default;
};

Reply Parse(Settings settings, const ReplySyntax& syntax, std::string_view text, bool by_character) {
  static const Tokenizer tokenizer(kTinyModel);
  static const std::vector<int32_t> open_prompt = tokenizer.Encode(kThinkOpen, false);
  ReplyParser parser(syntax, tokenizer, std::span(open_prompt).first(settings.Has('o') ? open_prompt.size() : 0));
  for (size_t offset = 0; offset < text.size(); ++offset) {
    if (text[offset] == '<' && !(settings.Has('m') && offset % 3 == 0)) parser.MarkControlToken(offset);
  }
  Reply reply;
  while (!text.empty()) {
    const size_t size = by_character ? FirstCharacter(text).size : text.size();
    parser.Push(text.substr(0, size), reply.parts);
    text.remove_prefix(size);
  }
  parser.Finish(/*cut=*/settings.Has('c'), reply.parts);
  reply.whole_calls = parser.has_whole_calls();
  return reply;
}

}  // namespace

void Fuzz(std::string_view input) {
  const Settings settings{PopUntil("\n", input)};
  const std::string text = ToValidUtf8(PopPart(input));
  const ReplySyntax syntax = MakeSyntax(settings, input);
  const Reply reply = Parse(settings, syntax, text, /*by_character=*/false);
  WINNOW_CHECK(reply == Parse(settings, syntax, text, /*by_character=*/true));
  for (const ReplyPart& part : reply.parts) {
    WINNOW_CHECK(ValidUtf8Size(part.text) == part.text.size());
    if (part.kind != ReplyPart::Kind::kCall) continue;
    WINNOW_CHECK(IsIdentifier(part.name));
    // What the model writes as JSON, or under a grammar, passes through unchecked.
    if (reply.whole_calls && syntax.calls != kJsonCalls && !settings.Has('e')) WINNOW_CHECK(Json::accept(part.text));
  }
}

}  // namespace winnow::test
