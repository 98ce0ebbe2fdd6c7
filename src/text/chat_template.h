#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace winnow {

// A model's chat template, rendered byte for byte as transformers does. Any number of threads may share one.
class ChatTemplate {
 public:
  // The limits on one rendering. A million tokens may be a million messages, and a fixed number of steps that allowed
  // for those would be slow to stop a small request.
  static constexpr int64_t kSteps = int64_t{1} << 25;
  static constexpr int64_t kStepsPerMessage = 1024;
  static constexpr size_t kTextBytes = size_t{128} << 20;

  // The template in `folder`: chat_template.jinja, else the one in tokenizer_config.json. Nothing if the model has
  // none. Throws Error, with a line number, if it is malformed or uses Jinja that is not supported.
  static std::optional<ChatTemplate> Load(const std::filesystem::path& folder);

  // The template `source` in place of the model's own. `folder` still supplies bos_token, eos_token and the like.
  ChatTemplate(std::string_view source, const std::filesystem::path& folder);

  // The prompt for `messages`, an array in which tool calls' arguments are already objects. `tools` is an array or
  // null. `kwargs` is null or an object of further variables, such as enable_thinking. Throws Error if the template
  // fails, calls raise_exception, or passes a limit.
  std::string Render(const nlohmann::ordered_json& messages, const nlohmann::ordered_json& tools,
                     bool add_generation_prompt, const nlohmann::ordered_json& kwargs) const;

 private:
  struct Parts;
  explicit ChatTemplate(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}

  std::shared_ptr<const Parts> parts_;
};

// The text of a token that `folder`/tokenizer_config.json names, such as eos_token. Throws Error if that is malformed.
std::optional<std::string> ReadSpecialToken(const std::filesystem::path& folder, std::string_view name);

}  // namespace winnow
