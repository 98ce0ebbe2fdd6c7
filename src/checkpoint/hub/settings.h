#pragma once

#include <chrono>
#include <filesystem>
#include <optional>
#include <string>

namespace winnow::hub {

// What huggingface_hub reads from the environment, with its defaults.
struct Settings {
  std::string endpoint;  // Without a final slash.
  std::filesystem::path cache;
  std::string token;  // Empty if there is none. Never to be logged.
  bool offline = false;
  std::chrono::seconds metadata_timeout{};  // For a whole request.
  std::chrono::seconds download_timeout{};  // For a silence within one.
  std::optional<std::string> ca_file;
  std::optional<std::string> ca_folder;
};

Settings ReadSettings();

}  // namespace winnow::hub
