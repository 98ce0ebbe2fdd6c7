#include "checkpoint/module_set.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <new>
#include <utility>

#include "base/error.h"

namespace winnow {
namespace {

constexpr size_t kMaxJoinedBytes = 8192;  // PCRE2 limits a compiled pattern to 64 KiB.

std::string Pcre2Message(int code) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(code, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

bool Matches(const pcre2_code* regex, std::string_view name) {
  thread_local const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> data(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  if (!data) throw std::bad_alloc();
  const int result =
      pcre2_match(regex, reinterpret_cast<PCRE2_SPTR>(name.data()), name.size(), 0, 0, data.get(), nullptr);
  if (result >= 0 || result == PCRE2_ERROR_NOMATCH) return result >= 0;
  throw Error("a pattern in quantization_config failed on {}: {}", name, Pcre2Message(result));
}

std::string GlobToRegex(std::string_view glob) {
  std::string regex;
  for (const char letter : glob) {
    if (letter == '*' || letter == '?') {
      regex += letter == '*' ? ".*" : ".";
    } else {
      if (std::ispunct(static_cast<unsigned char>(letter)) != 0) regex += '\\';
      regex += letter;
    }
  }
  return regex + '$';
}

}  // namespace

void ModuleSet::AddName(std::string name) { names_.insert(std::move(name)); }

void ModuleSet::AddParts(std::string_view parts) {
  if (parts.starts_with('.')) parts.remove_prefix(1);
  if (parts.ends_with('.')) parts.remove_suffix(1);
  parts_.emplace(parts);
}

// Configs list hundreds, and one pattern of many alternatives is far quicker than many patterns.
void ModuleSet::AddGlobs(const std::vector<std::string>& globs) {
  for (auto glob = globs.begin(); glob != globs.end();) {
    std::string joined = GlobToRegex(*glob++);
    while (glob != globs.end() && joined.size() < kMaxJoinedBytes) joined += '|' + GlobToRegex(*glob++);
    AddRegexAtStart(joined);
  }
}

void ModuleSet::AddRegexAtStart(std::string_view pattern) { AddRegex(pattern, PCRE2_ANCHORED); }

void ModuleSet::AddRegexAnywhere(std::string_view pattern) { AddRegex(pattern, 0); }

bool ModuleSet::Contains(std::string_view name) const {
  return names_.contains(name) || (!parts_.empty() && ContainsParts(name)) ||
         std::ranges::any_of(regexes_, [&](const auto& regex) { return Matches(regex.get(), name); });
}

void ModuleSet::AddRegex(std::string_view pattern, unsigned options) {
  int error = 0;
  size_t offset = 0;
  pcre2_code* const regex =
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(), options, &error, &offset, nullptr);
  if (regex == nullptr) throw Error("quantization_config has a bad pattern '{}': {}", pattern, Pcre2Message(error));
  pcre2_jit_compile(regex, PCRE2_JIT_COMPLETE);  // Where this fails, pcre2_match interprets the pattern.
  regexes_.emplace_back(regex, pcre2_code_free);
}

bool ModuleSet::ContainsParts(std::string_view name) const {
  constexpr size_t kNone = std::string_view::npos;
  while (!parts_.contains(name)) {
    const size_t first_dot = name.find('.');
    if (first_dot == kNone) return false;
    for (size_t dot = first_dot; dot != kNone; dot = name.find('.', dot + 1)) {
      if (parts_.contains(name.substr(0, dot))) return true;
    }
    name.remove_prefix(first_dot + 1);
  }
  return true;
}

}  // namespace winnow
