#include "cli/flags/arguments.h"

#include <fmt/format.h>
#include <yaml-cpp/yaml.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <iterator>
#include <optional>
#include <regex>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "base/log.h"
#include "cli/flags/suggestions.h"
#include "cli/flags/values.h"

namespace winnow {
namespace {

constexpr size_t kMaxDepth = 32;  // Of a dotted flag or a YAML value, whose aliases can form a cycle.

struct Argument {
  std::string flag;  // Empty for a word that is no flag's.
  std::string path;  // The "a.b" of --flag.a.b
  std::vector<std::string> values;

  // What it sets: a switch's two forms are the same, and so are MODEL and --model.
  std::string Subject() const {
    if (flag.empty()) return "model";
    return flag.substr(flag.starts_with("--no-") ? 5 : 2);
  }
};

FlagTable::value_type FindFlag(std::string name, const FlagTable& flags) {
  std::ranges::replace(name, '_', '-');
  if (const auto exact = flags.find(name); exact != flags.end()) return *exact;

  std::vector<std::string> longer;
  for (auto flag = flags.lower_bound(name); flag != flags.end() && flag->first.starts_with(name); ++flag) {
    longer.push_back(flag->first);
  }
  if (longer.size() == 1) return *flags.lower_bound(name);
  if (const auto advice = AdviceForLlamaCpp(name)) throw Error("'{}' is a flag of llama.cpp's. {}", name, *advice);
  if (!longer.empty()) throw Error("'{}' could be {}", name, fmt::join(longer, " or "));

  std::vector<std::string> known;
  for (const auto& [flag, arity] : flags) known.push_back(flag);
  const std::optional<std::string> nearest = NearestWord(name, known);
  throw Error("'{}' was not expected{}", name, nearest ? fmt::format(". Did you mean {}?", *nearest) : "");
}

std::string LongName(std::string_view name) {
  constexpr std::pair<std::string_view, std::string_view> kShortNames[] = {{"-tp", "--tensor-parallel-size"},
                                                                           {"-pp", "--pipeline-parallel-size"},
                                                                           {"-dp", "--data-parallel-size"},
                                                                           {"-ep", "--enable-expert-parallel"},
                                                                           {"-dcp", "--decode-context-parallel-size"},
                                                                           {"-sc", "--speculative-config"},
                                                                           {"-cc", "--compilation-config"},
                                                                           {"-q", "--quantization"},
                                                                           {"-h", "--help"}};
  const auto* found = std::ranges::find(kShortNames, name, [](const auto& names) { return names.first; });
  return std::string(found != std::end(kShortNames) ? found->second : name);
}

// A value that looks like a flag, as a prompt may, is still a value.
std::vector<Argument> ReadWords(std::span<char* const> words, const FlagTable& flags) {
  std::vector<Argument> arguments;
  for (size_t next = 0; next < words.size();) {
    const std::string_view word = words[next++];
    if (!word.starts_with('-')) {
      arguments.push_back({.values = {std::string(word)}});
      continue;
    }
    if (word.size() == 3 && word.starts_with("-O")) {
      arguments.push_back({.flag = FindFlag("--optimization-level", flags).first, .values = {{word.back()}}});
      continue;
    }
    const std::string_view name = word.substr(0, word.find('='));
    const size_t dot = std::min(name.find('.'), name.size());
    const auto [flag, arity] = FindFlag(LongName(name.substr(0, dot)), flags);
    Argument argument{.flag = flag, .path = std::string(name.substr(std::min(dot + 1, name.size())))};
    if (dot < name.size() && (arity != Arity::kValue || argument.path.empty()))
      throw Error("'{}' was not expected", name);

    if (name.size() < word.size()) {
      argument.values.emplace_back(word.substr(name.size() + 1));
    } else if (arity != Arity::kSwitch) {
      if (next == words.size()) throw Error("{} needs a value", name);
      argument.values.emplace_back(words[next++]);
    }
    while (arity == Arity::kList && next < words.size() && words[next][0] != '-')
      argument.values.emplace_back(words[next++]);
    arguments.push_back(std::move(argument));
  }
  return arguments;
}

// JSON if it is that, or else Python's booleans, a size or text.
Json GuessValue(const std::string& text) {
  if (text == "True" || text == "False") return text == "True";
  if (Json::accept(text)) return ParseJsonObject(fmt::format(R"({{"value":{}}})", text), "the value").at("value");
  try {
    return ParseBytes(text);
  } catch (const Error&) {
    return text;
  }
}

// A path that ends with + appends to a list.
void SetPart(Json& object, const Argument& part) {
  std::string_view path = part.path;
  const bool appends = path.ends_with('+');
  path.remove_suffix(appends ? 1 : 0);
  const std::vector<std::string_view> keys = SplitList(path, '.');
  if (keys.size() > kMaxDepth) throw Error("{} has more than {} dotted parts", part.flag, kMaxDepth);

  Json* place = &object;
  for (const std::string_view key : keys) {
    if (!place->is_object()) *place = Json::object();
    place = &(*place)[std::string(key)];
  }
  if (!appends) {
    *place = GuessValue(part.values.front());
    return;
  }
  if (!place->is_array()) *place = Json::array();
  for (const std::string_view item : SplitList(part.values.front())) place->push_back(GuessValue(std::string(item)));
}

// A flag's dotted parts become one object. It goes last, and so replaces a whole one, as in vLLM.
void MergeDottedParts(std::vector<Argument>& arguments) {
  std::map<std::string, Json> objects;
  for (const Argument& argument : arguments) {
    if (!argument.path.empty()) SetPart(objects[argument.flag], argument);
  }
  std::erase_if(arguments, [](const Argument& argument) { return !argument.path.empty(); });
  for (const auto& [flag, object] : objects) arguments.push_back({.flag = flag, .values = {DumpJson(object)}});
}

Json ToJson(const YAML::Node& node, size_t depth = 0) {
  if (depth > kMaxDepth) throw Error("a value is nested more than {} deep", kMaxDepth);
  if (node.IsScalar()) {
    const bool quoted = node.Tag() == "!";
    return quoted ? Json(node.Scalar()) : GuessValue(node.Scalar());
  }
  Json json = node.IsMap() ? Json::object() : node.IsSequence() ? Json::array() : Json();
  for (const auto& item : node) {
    if (node.IsMap()) {
      json[item.first.Scalar()] = ToJson(item.second, depth + 1);
    } else {
      json.push_back(ToJson(item, depth + 1));
    }
  }
  return json;
}

// YAML takes "#secret" for a comment, "&secret" for an anchor and "!secret" for a tag. Each leaves no value.
std::string ReadValue(const std::string& key, const YAML::Node& value) {
  if (value.IsNull() || (value.Tag().size() > 1 && value.Tag().starts_with('!'))) {
    throw Error("{} has no value. Put one that starts with #, & or ! in quotes, or remove the line", key);
  }
  return value.IsScalar() ? value.Scalar() : DumpJson(ToJson(value));
}

Argument ReadSetting(const std::string& key, const YAML::Node& value, const FlagTable& flags) {
  const auto [flag, arity] = FindFlag("--" + key, flags);
  if (flag == "--config") throw Error("it cannot name another");
  if (arity == Arity::kSwitch) {
    bool on = false;
    if (!YAML::convert<bool>::decode(value, on)) throw Error("{} must be true or false", key);
    return {.flag = flag, .values = {on ? "true" : "false"}};
  }
  if (arity == Arity::kList && value.IsMap())
    throw Error("{} must be a value or a list. Are the lines after it indented?", key);
  if (arity == Arity::kValue || !value.IsSequence()) return {.flag = flag, .values = {ReadValue(key, value)}};
  if (value.size() == 0) throw Error("{} needs a value", key);
  Argument list{.flag = flag};
  for (const auto& item : value) list.values.push_back(ReadValue(key, item));
  return list;
}

// The library knows no line end but LF and CRLF, and would let a comment run on past one of YAML's others.
std::string ReadLines(const std::string& path) {
  return std::regex_replace(ReadTextFile(path), std::regex("\r\n?|\xC2\x85"), "\n");
}

YAML::Node ReadDocument(const std::string& text) {
  const std::vector<YAML::Node> documents = YAML::LoadAll(text);
  YAML::LoadAll(text + "\n...\n");  // Only with a marker at the end does it refuse a quote that is never closed.
  const auto has_content = [](const YAML::Node& document) { return !document.IsNull(); };
  if (std::ranges::count_if(documents, has_content) > 1)
    throw Error("it has several YAML documents. Remove the --- between them");
  const auto found = std::ranges::find_if(documents, has_content);
  return found != documents.end() ? *found : YAML::Node();
}

std::vector<Argument> ReadConfig(const std::string& path, const FlagTable& flags) {
  try {
    const std::string text = ReadLines(path);
    const YAML::Node settings = ReadDocument(text);
    if (!settings.IsMap() && !settings.IsNull()) throw Error("it must be a YAML map of flags' names to their values");
    std::vector<Argument> arguments;
    for (const auto& item : settings) {
      const std::string& key = item.first.Scalar();
      const std::string flag = FindFlag("--" + key, flags).first;
      const bool guards_access = flag == "--api-key" || flag.starts_with("--allowed-");
      if (guards_access && std::ranges::count(arguments, flag, &Argument::flag) > 0)
        throw Error("it sets {} twice", key);
      if (item.second.IsNull() && !guards_access) {
        LogWarning("--config {}: {} has no value, and so no effect", path, key);
      } else {
        arguments.push_back(ReadSetting(key, item.second, flags));
      }
    }
    if (std::regex_search(text, std::regex(R"((^|\n)[ \t]*api[-_]key[ \t]*:)")) &&
        std::ranges::count(arguments, "--api-key", &Argument::flag) == 0) {
      throw Error("api-key is indented, and so is part of the setting before it");
    }
    return arguments;
  } catch (const std::runtime_error& error) {
    throw Error("--config {}: {}", path, error.what());
  }
}

// The command line beats the file.
void AddConfig(std::vector<Argument>& arguments, const FlagTable& flags) {
  const auto is_config = [](const Argument& argument) { return argument.flag == "--config"; };
  const auto config = std::ranges::find_if(arguments, is_config);
  if (config == arguments.end()) return;
  if (std::ranges::count_if(arguments, is_config) > 1) throw Error("--config is given more than once");

  std::vector<Argument> settings = ReadConfig(config->values.front(), flags);
  std::erase_if(settings, [&](const Argument& setting) {
    return std::ranges::count(arguments, setting.Subject(), &Argument::Subject) > 0;
  });
  std::ranges::move(settings, std::back_inserter(arguments));
}

}  // namespace

std::vector<std::string> PlainArguments(std::span<char* const> words, const FlagTable& flags) {
  std::vector<Argument> arguments = ReadWords(words, flags);
  MergeDottedParts(arguments);
  AddConfig(arguments, flags);
  // MODEL goes first, where no list can take it for one of its values.
  std::ranges::stable_partition(arguments, [](const Argument& argument) { return argument.flag.empty(); });

  std::vector<std::string> plain;
  for (const auto& [flag, path, values] : arguments) {
    if (!flag.empty() && flags.at(flag) == Arity::kSwitch && !values.empty()) {
      plain.push_back(fmt::format("{}={}", flag, values.front()));
      continue;
    }
    if (!flag.empty()) plain.push_back(flag);
    const bool is_list = !flag.empty() && flags.at(flag) == Arity::kList;
    for (const std::string& value : values) plain.push_back(is_list ? kListItemMark + value : value);
  }
  return plain;
}

}  // namespace winnow
