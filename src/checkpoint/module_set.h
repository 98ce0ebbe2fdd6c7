#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

struct pcre2_real_code_8;

namespace winnow {

// Modules' names, given in any of the ways that quantisation configs give them.
class ModuleSet {
 public:
  void AddName(std::string name);
  // Names that contain these whole dotted parts: `mlp.gate` is in `model.layers.3.mlp.gate`, but not in
  // `mlp.gate_proj`.
  void AddParts(std::string_view parts);
  // The whole name must match. `*` spans dots.
  void AddGlobs(const std::vector<std::string>& globs);
  // As Python's re.match and re.search. Both throw Error for a malformed pattern.
  void AddRegexAtStart(std::string_view pattern);
  void AddRegexAnywhere(std::string_view pattern);

  bool Contains(std::string_view name) const;

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  using Strings = std::unordered_set<std::string, Hash, std::equal_to<>>;

  void AddRegex(std::string_view pattern, unsigned options);
  bool ContainsParts(std::string_view name) const;

  Strings names_;
  Strings parts_;
  std::vector<std::shared_ptr<pcre2_real_code_8>> regexes_;
};

}  // namespace winnow
