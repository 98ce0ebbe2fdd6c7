// A call as a name, and then keys and values between tags. Nothing is escaped, and strings have no quotes.
//
// Under load, models drop a tag or add one, and a value may also quote tags. So no single tag decides anything. From
// the first tag after a value's text, tokens are held until their shape shows what they are. A shape has a letter for
// each:
//
//   O C   a call's opening and closing tags        K k   a key's        V v   a value's
//   t     text that is not blank                   $     the end of the reply
//
// Between two values a sound call has "vKtkV", and after its last "vC".

#include <algorithm>
#include <cstddef>
#include <set>
#include <vector>

#include "text/jinja/strings.h"
#include "text/reply/call_reader.h"

namespace winnow {
namespace {

using jinja::Side;
using jinja::Strip;

constexpr size_t kNone = std::string_view::npos;
constexpr size_t kMaxHeldTokens = 256;  // Each new one has them all looked at again.

bool Has(std::string_view shape, char kind) { return shape.find(kind) != kNone; }

// In DSML, a name or a key is an attribute, and more of the tag follows its closing quote.
std::string_view Unquoted(std::string_view text) { return Strip(text.substr(0, text.find('"')), Side::kBoth); }

// One argument's value, on its way into JSON.
class Value {
 public:
  explicit Value(ValueTypes types) : types_(types) {}

  void AddText(std::string_view text) {
    held_ += text;
    has_text_ |= !text.empty();
    for (const char c : types_.string ? "" : text) {
      in_quotes_ ^= c == '"' && !escaped_;
      escaped_ = !escaped_ && c == '\\';
    }
  }

  // Whether it is JSON, and has got as far as the inside of one of its strings.
  bool in_quotes() const { return in_quotes_; }

  void AddTag(std::string_view tag) {
    if (tag.empty()) return;
    ++tags_;
    (tags_ == 1 && !has_text_ ? leading_tag_ : held_) += tag;
  }

  // Other values wait for their end, which may change their type.
  void StreamIfString(std::string& json) {
    if (tags_ > 1) held_.insert(0, std::exchange(leading_tag_, {}));
    if (!leading_tag_.empty() || (!in_string_ && !IsSurelyString(held_, types_))) return;
    if (!std::exchange(in_string_, true)) json += '"';
    json += EscapeJson(std::exchange(held_, {}));
  }

  // A value's only tag is a stray one if it is at either end of its text. Any other is quoted.
  bool IsStrayAtEnd() const { return tags_ == 0 && has_text_; }

  void End(std::string& json) {
    if (tags_ > 1 || !has_text_) held_.insert(0, leading_tag_);
    json += in_string_ ? EscapeJson(held_) + '"' : ToTypedJson(held_, types_);
  }

 private:
  ValueTypes types_;
  std::string leading_tag_;
  std::string held_;
  int tags_ = 0;
  bool has_text_ = false;
  bool in_string_ = false;
  bool in_quotes_ = false;
  bool escaped_ = false;
};

class TaggedCallReader final : public CallReader {
 public:
  TaggedCallReader(const CallFormat& format, const Tools& tools, bool well_formed)
      : format_(format), tools_(tools), well_formed_(well_formed), is_dsml_(format == kDsmlCalls) {}

  void Read(TagScanner& scanner) override {
    scanner_ = &scanner;
    for (bool more = true; more && status_ == Status::kOpen;) {
      const auto [text, tag] = Scan();
      more = !tag.empty();
      name_.empty()                            ? ReadName(text, tag)
      : well_formed_&& value_&& shape_.empty() ? ReadValue(text, tag)
                                               : Hold(text, tag);
      const bool has_closed = shape_.find('C', shape_.find('v')) != kNone;
      if (!more && scanner.ended() && !name_.empty() && (!scanner.is_cut() || has_closed)) HoldToken('$', "");
      Settle();
    }
    if (value_ && status_ == Status::kOpen) value_->StreamIfString(arguments_);
  }

 private:
  struct Token {
    std::string space;  // Before it.
    std::string text;
  };

  TagScanner::Piece Scan() const {
    const CallFormat& f = format_;
    if (well_formed_ && value_ && shape_.empty()) return scanner_->Read({f.value_close});
    if (!is_dsml_) return scanner_->Read({f.open, f.close, f.key_open, f.key_close, f.value_open, f.value_close});
    const bool in_tag = name_.empty() || shape_.ends_with('K') || shape_.ends_with("Kt");
    return scanner_->Read({f.open, f.close, f.block_close, f.key_open, f.value_close, in_tag ? f.value_open : ""});
  }

  char KindOf(std::string_view tag) const {
    if (tag == format_.key_open || tag == format_.key_close) return tag == format_.key_open ? 'K' : 'k';
    if (tag == format_.value_open || tag == format_.value_close) return tag == format_.value_open ? 'V' : 'v';
    return tag == format_.open ? 'O' : 'C';
  }

  // The name then counts as a value that has been closed.
  void ReadName(std::string_view text, std::string_view tag) {
    markup_.append(text).append(tag);
    written_name_ += text;
    const std::string_view name = is_dsml_ ? Unquoted(written_name_) : Strip(written_name_, Side::kBoth);
    if (tag.empty() && (!scanner_->ended() || scanner_->is_cut())) {
      if (!tools_.MayBegin(name)) Reject();
      return;
    }
    const char kind = tag.empty() ? '$' : KindOf(tag);
    if (name.empty() && Has("OKkVv", kind) && !is_dsml_) return;

    // Without its K, the first key runs on from the name. A name that is not declared could be prose that quotes a tag.
    const size_t split = kind == 'k' ? tools_.SplitNameAndParameter(name) : 0;
    const bool is_sound = Has(is_dsml_ ? "V" : "KC", kind) && !written_name_.starts_with(' ');
    if (split > 0 ? tools_.Has(name) : !tools_.Has(name) && !(is_sound && tools_.MayBeCalled(name))) return Reject();
    name_ = split > 0 ? name.substr(0, split) : name;
    HoldToken('v', "");
    if (split > 0) HoldToken('t', name.substr(split));
    if (!is_dsml_ || kind != 'V') return Hold("", tag);
    if (Strip(written_name_, Side::kRight).ends_with('/')) HoldToken('C', "");
  }

  // A grammar lets the strings within JSON hold the closing tag.
  void ReadValue(std::string_view text, std::string_view tag) {
    value_->AddText(text);
    value_->in_quotes() ? value_->AddText(tag) : Hold("", tag);
  }

  void Reject() {
    scanner_->Unread(markup_);
    status_ = Status::kText;
  }

  void Hold(std::string_view text, std::string_view tag) {
    const std::string_view solid = Strip(text, Side::kRight);
    if (!solid.empty() && !shape_.ends_with('t')) {
      HoldToken('t', solid);
    } else if (!solid.empty()) {
      held_.back().text.append(std::exchange(space_, {})).append(solid);
    }
    space_ += text.substr(solid.size());
    if (tag.empty()) return;
    if (is_dsml_ && tag == format_.value_open) HoldToken('k', "");
    HoldToken(KindOf(tag), tag);
  }

  void HoldToken(char kind, std::string_view text) {
    shape_ += kind;
    held_.push_back({std::exchange(space_, {}), std::string(text)});
  }

  void Drop(size_t first, size_t end) {
    shape_.erase(first, end - first);
    held_.erase(held_.begin() + static_cast<ptrdiff_t>(first), held_.begin() + static_cast<ptrdiff_t>(end));
  }

  void Settle() {
    for (bool changed = true; changed && status_ == Status::kOpen && !shape_.empty();) {
      const size_t text = shape_.find('t');
      const size_t value_end = shape_.find('v');
      changed = value_end < text ? SettleAfterValue(value_end, text) : SettleInValue(text);
    }
    if (status_ == Status::kOpen && held_.size() > kMaxHeldTokens) Has(shape_, 'v') ? Break() : Quote(held_.size());
  }

  // These return whether they have decided anything. `text` is the first such token, if there is one.
  bool SettleInValue(size_t text) {
    if (const size_t close = shape_.find('C'); close < text) {
      const size_t next =
          shape_.find_first_of("vV$", close);  // If the value goes on, it will close before another opens.
      if (next == kNone) return false;
      return shape_[next] == 'v' ? Quote(next) : Close(close, close + 1);
    }
    if (text == kNone) return shape_.ends_with('$') && Break();
    if (text > 0 && shape_[text - 1] == 'K') {
      const std::string_view after = std::string_view(shape_).substr(text + 1);
      if (after.empty() || after == "k") return false;
      if (after.starts_with("kV") && IsNewKey(Unquoted(held_[text].text))) return Begin(text - 1, text, text + 3);
    }
    return Quote(text + 1);
  }

  bool SettleAfterValue(size_t value_end, size_t text) {
    if (text == kNone) return shape_.ends_with('$') && Close(value_end, shape_.size());
    const std::string_view between = std::string_view(shape_).substr(value_end + 1, text - value_end - 1);
    const bool opens_key = Has(between, 'K');
    const bool ends_call = Has(between, 'C') || Has(between, 'O');
    const size_t open = shape_.find_last_of("OC", text);
    const size_t rest = ends_call && shape_[open] == 'O' ? open : text;
    if (ends_call && (!opens_key || (Has(between, 'C') && rest == open))) return Close(value_end, rest);

    if (text + 1 == shape_.size()) return false;
    const char next = shape_[text + 1];
    if (next == 'k' && ends_call &&
        is_dsml_) {  // Either that tag is stray, or the next call has lost the one with its name.
      return IsNewKey(Unquoted(held_[text].text)) ? Break() : Close(value_end, text - 1);
    }
    if (next == 'k' || (opens_key && !ends_call)) return SettleAfterKey(value_end, text);
    if (ends_call) return Close(value_end, rest);
    // In DSML it is more likely a value that has lost the tag with its key.
    if (next == 'v') return value_ && !is_dsml_ ? Quote(text + 1) : Break();
    if (keys_.empty()) return TakeJsonArguments(text);
    Drop(text, text + 1);
    return true;
  }

  bool SettleAfterKey(size_t value_end, size_t key) {
    const size_t key_end = shape_.find('k', key);
    for (size_t at = key + 1; at < shape_.size(); ++at) {
      const char kind = shape_[at];
      if (kind == 'V' && key_end < at) return Begin(value_end, key, at + 1);
      if (kind == 't' && at - 1 == key_end) return Begin(value_end, key, at);
      if (kind == 't' || kind == '$') return Break();  // A key without a value.
      if (kind != 'V' && (kind != 'v' || at - 1 != key_end)) continue;
      // The tag before this one is missing, unless this one is stray.
      if (at + 1 == shape_.size()) return false;
      if (shape_[at + 1] != (kind == 'V' ? 'k' : 'V')) return Begin(value_end, key, kind == 'V' ? at + 1 : at);
    }
    return false;
  }

  bool IsNewKey(std::string_view key) const {
    return !keys_.contains(key) && (tools_.Has(name_) ? tools_.HasParameter(name_, key) : IsIdentifier(key));
  }

  // Some calls have one JSON object in place of their keys and values.
  bool TakeJsonArguments(size_t text) {
    const std::string_view json = Strip(held_[text].text, Side::kBoth);
    if (!json.starts_with('{') || !IsJson(json) || !Has("C$", shape_[text + 1])) return Break();
    arguments_ = json;
    Leave(text + 2, Status::kWhole);
    return true;
  }

  // The first `count` tokens are part of the value.
  bool Quote(size_t count) {
    for (size_t i = 0; i < count; ++i) {
      value_->AddText(held_[i].space);
      shape_[i] == 't' ? value_->AddText(held_[i].text) : value_->AddTag(held_[i].text);
    }
    Drop(0, count);
    return true;
  }

  // It ends before the token at `end`.
  void EndValue(size_t end) {
    if (!value_) return;
    std::string_view space = held_[end].space;
    if (is_dsml_ && shape_[end] != 'v' && space.ends_with('\n')) space.remove_suffix(1);  // It parts its tags by them.
    for (size_t i = 0; i < end; ++i) {
      value_->AddText(held_[i].space);
      if (end > 1 || !value_->IsStrayAtEnd()) value_->AddTag(held_[i].text);
    }
    value_->AddText(space);
    value_->End(arguments_);
  }

  // The next argument's value starts with the token at `start`.
  bool Begin(size_t value_end, size_t key_at, size_t start) {
    EndValue(value_end);
    const std::string_view written = held_[key_at].text;
    const std::string key(is_dsml_ ? Unquoted(written) : Strip(written, Side::kBoth));
    ValueTypes types = tools_.TypesOf(name_, key);
    if (is_dsml_ && written.ends_with(R"(string="true")")) types = {.string = true};
    if (is_dsml_ && written.ends_with(R"(string="false")")) types.string = false;
    value_.emplace(types);
    arguments_ += (keys_.empty() ? "{\"" : ", \"") + EscapeJson(key) + "\": ";
    keys_.insert(key);
    Drop(0, start);
    return true;
  }

  bool Close(size_t value_end, size_t rest) {
    EndValue(value_end);
    arguments_ += keys_.empty() ? "{}" : "}";
    Leave(rest, Status::kWhole);
    return true;
  }

  bool Break() {
    if (keys_.empty()) arguments_ = "{";
    if (value_) value_->StreamIfString(arguments_);
    Leave(std::min(shape_.find('t'), held_.size()), Status::kBroken);
    return true;
  }

  // The tokens from `rest` on are no part of this call.
  void Leave(size_t rest, Status status) {
    std::string text;
    for (size_t i = rest; i < held_.size(); ++i) text.append(held_[i].space).append(held_[i].text);
    scanner_->Unread(text + space_);
    status_ = status;
  }

  const CallFormat& format_;
  const Tools& tools_;
  bool well_formed_;
  bool is_dsml_;
  TagScanner* scanner_ = nullptr;

  std::string markup_;  // All that has been read, until there is a name.
  std::string written_name_;
  std::set<std::string, std::less<>> keys_;
  std::optional<Value> value_;  // The last one. It ends only when what follows it is clear.

  std::string shape_;
  std::vector<Token> held_;
  std::string space_;  // After the last of them.
};

}  // namespace

std::unique_ptr<CallReader> MakeTaggedCallReader(const CallFormat& format, const Tools& tools, bool well_formed) {
  return std::make_unique<TaggedCallReader>(format, tools, well_formed);
}

}  // namespace winnow
