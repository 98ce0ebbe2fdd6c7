#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer.h"

namespace winnow {

// Finds tags in a stream of text. A tag that the tokenizer has as one control token counts only where the model wrote
// that token: spelled out in other tokens, it is text.
class TagScanner {
 public:
  struct Piece {
    std::string text;
    std::string_view tag;  // What ended `text`. Empty if the stream has run dry first.
  };

  // `tokenizer` must outlive this. Without one, every tag is found by its text.
  explicit TagScanner(const Tokenizer* tokenizer) : tokenizer_(tokenizer) {}

  // Says that a control token starts at this byte of the stream. It comes before that byte, and offsets ascend.
  void MarkControlToken(size_t offset) { control_offsets_.push_back(offset); }
  void Push(std::string_view text) { unread_ += text; }
  // If something other than the model has `cut` the stream, the start of a tag at its end is dropped.
  void End(bool cut) { ending_ = cut ? Ending::kCut : Ending::kWhole; }
  bool ended() const { return ending_ != Ending::kNone; }
  bool is_cut() const { return ending_ == Ending::kCut; }

  // Reads through the first of `tags`, or else up to what may yet become one. Empty tags match nothing.
  Piece Read(std::initializer_list<std::string_view> tags);
  // Puts back the text that was read last.
  void Unread(std::string_view text);

 private:
  enum class Ending : uint8_t { kNone, kWhole, kCut };

  bool MayStartAt(std::string_view tag, size_t at) const;
  Piece Take(size_t size, std::string_view tag);

  const Tokenizer* tokenizer_;
  std::vector<size_t> control_offsets_;
  size_t read_bytes_ = 0;
  std::string unread_;
  Ending ending_ = Ending::kNone;
};

}  // namespace winnow
