// A call as an object with a name and arguments, in either order. The arguments pass through as the model wrote them.

#include <nlohmann/json.hpp>

#include "text/jinja/strings.h"
#include "text/reply/call_reader.h"

namespace winnow {
namespace {

class JsonCallReader final : public CallReader {
 public:
  JsonCallReader(const CallFormat& format, const Tools& tools) : format_(format), tools_(tools) {}

  void Read(TagScanner& scanner) override {
    while (status_ == Status::kOpen) {
      const auto [text, tag] = scanner.Read({format_.open, format_.close});
      markup_ += text;
      const std::string_view start = jinja::Strip(markup_, jinja::Side::kLeft);
      const bool is_object = start.empty() || start.front() == '{';
      if (is_object) Scan(text);
      if (in_string_ && !tag.empty()) {
        markup_ += tag;
        Scan(tag);
      } else if (!tag.empty() || !is_object || (scanner.ended() && !scanner.is_cut())) {
        if (tag == format_.open || name_.empty()) scanner.Unread(tag);
        Close(scanner);
      } else {
        return;
      }
    }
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
      if (const auto name = jinja::Strip(text, jinja::Side::kBoth); tools_.MayBeCalled(name)) name_ = name;
    } else if (IsAtArguments() && !text.empty()) {  // Encoded twice, as on OpenAI's wire.
      arguments_ = std::move(text);
      has_arguments_ = true;
    }
  }

  bool IsAtArguments() const { return at_value_ && (key_ == "arguments" || key_ == "parameters") && !has_arguments_; }

  void Pass(char c) {
    if (!streaming_) return;
    arguments_ += c;
    has_arguments_ = true;
  }

  void Close(TagScanner& scanner) {
    if (name_.empty()) {
      scanner.Unread(markup_);
      status_ = Status::kText;
      return;
    }
    const bool is_whole = has_arguments_ ? !streaming_ : TakeOtherMembers();
    status_ = is_whole ? Status::kWhole : Status::kBroken;
  }

  // Models also write the arguments beside the name. Those that are not the tool's own would make a wrong call.
  bool TakeOtherMembers() {
    constexpr size_t kMaxBytes = 1 << 14;  // Printing recurses.
    using Json = nlohmann::ordered_json;
    Json members = markup_.size() <= kMaxBytes ? Json::parse(markup_, nullptr, /*allow_exceptions=*/false) : Json();
    bool is_whole = members.is_object();
    Json arguments = Json::object();
    for (const auto& [key, value] : (is_whole ? members : arguments).items()) {
      if (key != "name" && tools_.HasParameter(name_, key)) {
        arguments[key] = value;
      } else if (key != "name" && key != "id" && key != "type" && !value.empty() && value != "") {
        is_whole = false;
      }
    }
    arguments_ = is_whole ? arguments.dump() : "{";
    return is_whole;
  }

  const CallFormat& format_;
  const Tools& tools_;
  std::string markup_;  // All that has been read.
  int depth_ = 0;       // The call's own members are at 1.
  bool in_string_ = false;
  bool escaped_ = false;
  std::string string_;  // The one being read at depth 1, with its quotes.
  std::string key_;
  bool at_value_ = false;
  bool streaming_ = false;
  bool has_arguments_ = false;
};

}  // namespace

std::unique_ptr<CallReader> MakeJsonCallReader(const CallFormat& format, const Tools& tools) {
  return std::make_unique<JsonCallReader>(format, tools);
}

}  // namespace winnow
