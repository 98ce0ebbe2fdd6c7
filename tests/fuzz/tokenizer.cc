// An input is a text and, as a second part, a tokenizer.json. Without that, the bundled model's reads it.

#include "text/tokenizer.h"

#include <string>
#include <vector>

#include "fuzz/target.h"
#include "support/files.h"
#include "text/detokenizer.h"
#include "text/unicode.h"

namespace winnow::test {
namespace {

void CheckDecoding(const Tokenizer& tokenizer, const std::vector<int32_t>& ids) {
  Detokenizer detokenizer(tokenizer, /*skip_special_tokens=*/true);
  std::string text;
  for (const int32_t id : ids) text += detokenizer.Push(id);
  text += detokenizer.Finish();
  WINNOW_CHECK(text == tokenizer.Decode(ids, /*skip_special_tokens=*/true));
  WINNOW_CHECK(ValidUtf8Size(text) == text.size());
}

void CheckText(std::string_view bytes) {
  static const Tokenizer tokenizer(kTinyModel);
  CheckDecoding(tokenizer, {bytes.begin(), bytes.end()});  // Half of these ids are negative.
  const std::string text = ToValidUtf8(bytes);
  WINNOW_CHECK(tokenizer.Decode(tokenizer.Encode(text, false), false) == text);

  const std::string marked = tokenizer.MarkAsText(text);
  const std::vector<int32_t> ids = tokenizer.EncodeMarked(marked + marked, false);
  WINNOW_CHECK(tokenizer.Decode(ids, false) == text + text);
  WINNOW_CHECK(std::ranges::none_of(ids, [](int32_t id) { return tokenizer.IsControl(id); }));

  const std::string normal = NormalizeNfc(text);
  WINNOW_CHECK(NormalizeNfc(normal) == normal);
}

void CheckFile(std::string_view file, std::string_view text) {
  static const TempFolder folder;
  folder.Write("tokenizer.json", file);
  try {
    const Tokenizer tokenizer(folder.path());
    CheckDecoding(tokenizer, tokenizer.EncodeMarked(text, /*add_special_tokens=*/true));
    CheckDecoding(tokenizer, tokenizer.EncodeMarked(tokenizer.MarkAsText(text), false));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): either may be refused.
  }
}

}  // namespace

void Fuzz(std::string_view input) {
  const std::string_view text = PopPart(input);
  if (input.empty()) return CheckText(text);
  CheckFile(input, text);
}

}  // namespace winnow::test
