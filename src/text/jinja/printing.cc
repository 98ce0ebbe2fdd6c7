#include "text/jinja/printing.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "text/jinja/budget.h"
#include "text/jinja/operators.h"
#include "text/jinja/strings.h"
#include "text/unicode.h"

namespace winnow::jinja {
namespace {

// fmt chooses the same digits as Python, and turns to an exponent at the same sizes.
std::string FloatText(double value) {
  if (std::isnan(value)) return "nan";
  std::string text = fmt::to_string(value);
  if (text.find_first_not_of("-0123456789") == std::string::npos) text += ".0";
  return text;
}

// Appends `character` as a backslash and a letter if it is among `characters`.
bool AppendShortEscape(char32_t character, std::u32string_view characters, std::string_view letters,
                       std::string& text) {
  const size_t index = characters.find(character);
  if (index == std::u32string_view::npos) return false;
  text += {'\\', letters[index]};
  return true;
}

void AppendStringRepr(std::string_view string, std::string& text) {
  SpendOnLooks(string.size());
  const auto has = [&](char c) { return string.find(c) != std::string_view::npos; };
  const char quote = has('\'') && !has('"') ? '"' : '\'';
  text += quote;
  while (!string.empty()) {
    const std::string_view bytes = string.substr(0, FirstCharacter(string).size);
    const uint32_t c = PopCharacter(string);
    if (AppendShortEscape(c, quote == '"' ? U"\\\n\r\t" : U"\\\n\r\t'", "\\nrt'", text)) continue;
    if (IsPrintable(c)) {
      text += bytes;  // As they are, so that a kTextMark gets through.
    } else if (c < 0x100) {
      text += fmt::format("\\x{:02x}", c);
    } else {
      text += c < 0x10000 ? fmt::format("\\u{:04x}", c) : fmt::format("\\U{:08x}", c);
    }
  }
  text += quote;
}

void AppendRepr(const Value& value, std::string& text) {
  SpendSteps(1);
  RequireRoomFor(text.size());
  if (value.Is(Type::kString)) {
    AppendStringRepr(value.AsString(), text);
  } else if (value.Is(Type::kUndefined)) {
    text += "Undefined";
  } else {
    AppendText(value, text);
  }
}

bool IsListOrTuple(const Value& value) {
  return value.Is(Type::kList) && (value.list_kind() == ListKind::kList || value.list_kind() == ListKind::kTuple);
}

void AppendListRepr(const Value& list, std::string& text) {
  const bool is_tuple = list.list_kind() == ListKind::kTuple;
  text += is_tuple ? '(' : '[';
  for (const char* separator = ""; const Value& item : list.AsList()) {
    text += std::exchange(separator, ", ");
    AppendRepr(item, text);
  }
  if (is_tuple && list.AsList().size() == 1) text += ',';
  text += is_tuple ? ')' : ']';
}

void AppendDictRepr(const Dict& dict, std::string& text) {
  text += '{';
  for (const char* separator = ""; const auto& [key, value] : dict) {
    text += std::exchange(separator, ", ");
    AppendRepr(key, text);
    text += ": ";
    AppendRepr(value, text);
  }
  text += '}';
}

class JsonWriter {
 public:
  JsonWriter(const JsonStyle& style, std::string& text) : style_(style), text_(text) {}

  void Write(const Value& value) {
    SpendSteps(1);
    if (value.Is(Type::kString)) {
      WriteString(value.AsString());
    } else if (IsListOrTuple(value)) {
      WriteItems('[', value.AsList(), ']');
    } else if (value.Is(Type::kDict) && style_.sort_keys) {
      Dict sorted = value.AsDict();
      std::ranges::stable_sort(sorted, IsLess, &Dict::value_type::first);
      WriteItems('{', sorted, '}');
    } else if (value.Is(Type::kDict)) {
      WriteItems('{', value.AsDict(), '}');
    } else {
      text_ += ScalarText(value);
    }
  }

 private:
  static std::string ScalarText(const Value& value) {
    if (value.Is(Type::kNone)) return "null";
    if (value.Is(Type::kBool)) return value.IsTrue() ? "true" : "false";
    if (!value.IsNumber()) value.FailAs("a value that JSON can hold");
    if (std::isnan(value.AsFloat())) return "NaN";
    if (std::isinf(value.AsFloat())) return value.AsFloat() < 0 ? "-Infinity" : "Infinity";
    return ToText(value);
  }

  void Write(const Dict::value_type& entry) {
    WriteString(entry.first.Is(Type::kString) ? entry.first.AsString() : ScalarText(entry.first));
    Append(style_.key_separator, text_);
    Write(entry.second);
  }

  template <typename Items>
  void WriteItems(char open, const Items& items, char close) {
    text_ += open;
    ++level_;
    for (const auto& item : items) {
      if (&item != items.data()) Append(style_.item_separator, text_);
      BreakLine();
      Write(item);
    }
    --level_;
    if (!items.empty()) BreakLine();
    text_ += close;
  }

  void BreakLine() {
    if (!style_.indent) return;
    SpendOnLooks(level_);
    text_ += '\n';
    for (int i = 0; i < level_; ++i) Append(*style_.indent, text_);
  }

  void WriteString(std::string_view string) {
    SpendOnLooks(string.size());
    text_ += '"';
    while (!string.empty()) {
      const std::string_view bytes = string.substr(0, FirstCharacter(string).size);
      const uint32_t c = PopCharacter(string);
      if (AppendShortEscape(c, U"\"\\\n\r\t\b\f", "\"\\nrtbf", text_)) continue;
      if (c >= ' ' && (c < 0x7F || !style_.ensure_ascii || bytes.front() == kTextMark)) {
        text_ += bytes;
      } else if (c < 0x10000) {
        text_ += fmt::format("\\u{:04x}", c);
      } else {
        text_ += fmt::format("\\u{:04x}\\u{:04x}", 0xD800 + ((c - 0x10000) >> 10), 0xDC00 + (c & 0x3FF));
      }
    }
    text_ += '"';
  }

  const JsonStyle& style_;
  std::string& text_;
  int level_ = 0;
};

}  // namespace

void AppendText(const Value& value, std::string& text) {
  switch (value.type()) {
    case Type::kUndefined:
      break;
    case Type::kNone:
      text += "None";
      break;
    case Type::kBool:
      text += value.IsTrue() ? "True" : "False";
      break;
    case Type::kInteger:
      text += fmt::format("{}", value.AsInteger());
      break;
    case Type::kFloat:
      text += FloatText(value.AsFloat());
      break;
    case Type::kString:
      Append(value.AsString(), text);
      break;
    case Type::kDict:
      AppendDictRepr(value.AsDict(), text);
      break;
    default:
      if (!IsListOrTuple(value)) value.FailAs("a value that can be printed");
      AppendListRepr(value, text);
  }
}

std::string ToText(const Value& value) {
  std::string text;
  AppendText(value, text);
  return text;
}

std::string ToJson(const Value& value, const JsonStyle& style) {
  std::string text;
  JsonWriter(style, text).Write(value);
  return text;
}

}  // namespace winnow::jinja
