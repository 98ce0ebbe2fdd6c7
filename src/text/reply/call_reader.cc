#include "text/reply/call_reader.h"

#include <algorithm>
#include <cstdint>

#include "text/jinja/strings.h"

namespace winnow {
namespace {

std::string_view Trim(std::string_view text) { return jinja::Strip(text, jinja::Side::kBoth); }

// A name, then keys and values between tags. Nothing is escaped, and strings have no quotes.
class TaggedCallReader : public CallReader {
 public:
  TaggedCallReader(const CallFormat& format, const Tools& tools) : format_(format), tools_(tools) {}

  TagScanner::Piece Read(TagScanner& scanner) override {
    TagScanner::Piece piece = ReadField(scanner);
    field_ += piece.text;
    if (state_ == State::kValue) StreamString();
    if (piece.tag == format_.close) {
      Close();
    } else if (!piece.tag.empty()) {
      EndField();
    }
    return piece;
  }

  void CloseIfWhole() override {
    if (state_ == State::kName || state_ == State::kAfterValue) Close();
  }

 private:
  enum class State : uint8_t { kName, kKey, kBeforeValue, kValue, kAfterValue };

  TagScanner::Piece ReadField(TagScanner& scanner) const {
    switch (state_) {
      case State::kKey:
        return scanner.Read({format_.key_close, format_.close});
      case State::kBeforeValue:
        return scanner.Read({format_.value_open, format_.close});
      case State::kValue:
        return scanner.Read({format_.value_close});
      default:
        return scanner.Read({format_.key_open, format_.close});
    }
  }

  void EndField() {
    switch (state_) {
      case State::kName:
        name_ = jinja::Strip(field_, jinja::Side::kBoth, " \t\r\n\">");  // DSML's is an attribute.
        [[fallthrough]];
      case State::kAfterValue:
        state_ = State::kKey;
        break;
      case State::kKey:
        key_ = Trim(field_);
        state_ = State::kBeforeValue;
        break;
      case State::kBeforeValue:
        types_ = TypesOfValue(field_);
        arguments_ += (std::exchange(has_arguments_, true) ? ", \"" : "{\"") + EscapeJson(key_) + "\": ";
        state_ = State::kValue;
        break;
      case State::kValue:
        arguments_ += std::exchange(in_string_, false) ? "\"" : ToTypedJson(field_, types_);
        state_ = State::kAfterValue;
        break;
    }
    field_.clear();
  }

  // Other values wait for their end, which may change their type.
  void StreamString() {
    if (!in_string_ && !IsSurelyString(field_, types_)) return;
    if (!std::exchange(in_string_, true)) arguments_ += '"';
    arguments_ += EscapeJson(std::exchange(field_, {}));
  }

  ValueTypes TypesOfValue(std::string_view attribute) const {
    if (Trim(attribute) == R"(string="true")") return {.string = true};
    ValueTypes types = tools_.TypesOf(name_, key_);
    if (Trim(attribute) == R"(string="false")") types.string = false;
    return types;
  }

  void Close() {
    if (state_ == State::kName) EndField();
    arguments_ += has_arguments_ ? "}" : "{}";
    closed_ = true;
  }

  const CallFormat& format_;
  const Tools& tools_;
  State state_ = State::kName;
  std::string field_;  // The text since the last tag, less what has been streamed.
  std::string key_;
  ValueTypes types_;
  bool has_arguments_ = false;
  bool in_string_ = false;
};

// An object with a name and arguments, in either order. The arguments pass through as the model wrote them.
class JsonCallReader : public CallReader {
 public:
  explicit JsonCallReader(const CallFormat& format) : format_(format) {}

  TagScanner::Piece Read(TagScanner& scanner) override {
    TagScanner::Piece piece = scanner.Read({format_.close});
    Scan(piece.text);
    if (in_string_) {
      Scan(piece.tag);
    } else if (!piece.tag.empty()) {
      Close();
    }
    return piece;
  }

  void CloseIfWhole() override {
    if (depth_ <= 1 && !in_string_) Close();
  }

 private:
  void Scan(std::string_view text) {
    for (const char c : text) {
      if (in_string_) {
        ScanString(c);
      } else if (c == '{' || c == '[') {
        if (++depth_ == 2) streaming_ = c == '{' && IsAtArguments();
        Pass(c);
      } else if (c == '}' || c == ']') {
        Pass(c);
        if (--depth_ <= 1) streaming_ = false;
      } else if (c == '"') {
        in_string_ = true;
        string_ = c;
        Pass(c);
      } else {
        if (depth_ == 1 && (c == ':' || c == ',')) at_value_ = c == ':';
        Pass(c);
      }
    }
  }

  void ScanString(char c) {
    Pass(c);
    if (depth_ == 1) string_ += c;
    in_string_ = escaped_ || c != '"';
    escaped_ = !escaped_ && c == '\\';
    if (in_string_ || depth_ != 1) return;
    std::string text = ParseJsonString(string_).value_or("");
    if (!at_value_) {
      key_ = std::move(text);
    } else if (key_ == "name" && name_.empty()) {
      name_ = Trim(text);
    } else if (IsAtArguments() && !text.empty()) {  // Encoded twice, as on OpenAI's wire.
      arguments_ = std::move(text);
      has_arguments_ = true;
    }
  }

  bool IsAtArguments() const { return at_value_ && key_ == "arguments" && !has_arguments_; }

  void Pass(char c) {
    if (!streaming_) return;
    arguments_ += c;
    has_arguments_ = true;
  }

  void Close() {
    if (!has_arguments_) arguments_ = "{}";
    closed_ = true;
  }

  const CallFormat& format_;
  int depth_ = 0;  // The call's own members are at 1.
  bool in_string_ = false;
  bool escaped_ = false;
  std::string string_;  // The one being read at depth 1, with its quotes.
  std::string key_;
  bool at_value_ = false;
  bool streaming_ = false;
  bool has_arguments_ = false;
};

}  // namespace

bool CallFormat::HasInTag(std::string_view text) const {
  const auto tags = {open, close, key_open, key_close, value_open, value_close};
  return std::ranges::any_of(tags, [&](std::string_view tag) { return tag.find(text) != std::string_view::npos; });
}

std::unique_ptr<CallReader> CallReader::For(const CallFormat& format, const Tools& tools) {
  if (format.key_open.empty()) return std::make_unique<JsonCallReader>(format);
  return std::make_unique<TaggedCallReader>(format, tools);
}

}  // namespace winnow
