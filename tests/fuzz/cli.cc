// An input is a command line with a word on each line, then a --config file, and then a server's chat stream.

#include <string>
#include <vector>

#include "cli/client/chat_stream.h"
#include "cli/flags/arguments.h"
#include "cli/flags/gpus.h"
#include "cli/flags/values.h"
#include "fuzz/target.h"
#include "support/files.h"

namespace winnow::test {
namespace {

template <typename Parse>
void Try(Parse parse) {
  try {
    parse();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it was refused with a message.
  }
}

void ReadFlags(std::string_view line, std::string_view yaml) {
  static const TempFolder folder;
  static const FlagTable kFlags = {
      {"--config", Arity::kValue}, {"--gpus", Arity::kValue}, {"--api-key", Arity::kList}, {"--json", Arity::kSwitch}};
  if (line.find("-c") != std::string_view::npos || line.find("-_") != std::string_view::npos)
    return;  // It reads no other file.
  folder.Write("flags.yaml", std::string(yaml));
  std::vector<std::string> words = {"--config", folder.path() / "flags.yaml"};
  for (const std::string_view word : SplitList(line, '\n')) {
    words.emplace_back(word);
    Try([&] { ParseGpus(word); });
    Try([&] { ParseGibibytes(word); });
  }
  std::vector<char*> pointers(words.size());
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  Try([&] { PlainArguments(pointers, kFlags); });
}

std::string TextInPieces(std::string_view bytes, size_t size) {
  std::string text;
  ChatStream stream;
  for (size_t at = 0; at < bytes.size(); at += size) {
    for (const AnswerPiece& piece : stream.Push(bytes.substr(at, size))) text += piece.text;
  }
  return text;
}

}  // namespace

void Fuzz(std::string_view input) {
  const std::string_view line = PopPart(input);
  ReadFlags(line, PopPart(input));
  Try([&] { WINNOW_CHECK(TextInPieces(input, input.size()) == TextInPieces(input, 3)); });
}

}  // namespace winnow::test
