#include "text/detokenizer.h"

#include <utility>

#include "text/unicode.h"

namespace winnow {

std::string Detokenizer::Push(int32_t id) {
  if (skip_special_tokens_ && tokenizer_->IsSpecial(id)) return {};
  pending_ += tokenizer_->TokenBytes(id);
  std::string text;
  const size_t cut_size = AppendWholeCharacters(pending_, text).size();
  pending_.erase(0, pending_.size() - cut_size);
  return text;
}

std::string Detokenizer::Finish() { return ToValidUtf8(std::exchange(pending_, {})); }

}  // namespace winnow
