#include "checkpoint/hub/settings.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <system_error>

#include "base/ascii.h"
#include "base/environment.h"
#include "base/error.h"
#include "base/file.h"
#include "base/log.h"

namespace winnow::hub {
namespace {

namespace fs = std::filesystem;

std::optional<std::string> Either(const char* name, const char* older_name) {
  const std::optional<std::string> value = Variable(name);
  return value ? value : Variable(older_name);
}

fs::path Home() {
  if (const auto home = Variable("HOME")) return *home;
  const passwd* user = getpwuid(getuid());  // NOLINT(concurrency-mt-unsafe): nothing else looks up users.
  return user != nullptr ? user->pw_dir : "/";
}

// Container and service files set variables without a shell to expand "~".
fs::path PathOr(const std::optional<std::string>& value, const fs::path& fallback) {
  if (!value) return fallback;
  return value->starts_with("~/") ? Home() / value->substr(2) : fs::path(*value);
}

bool IsTrue(std::string_view text) {
  const std::string value = AsciiLower(text);
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

std::chrono::seconds Timeout(const char* name) {
  constexpr int64_t kLongest = 3600;
  const std::string text = Variable(name).value_or("10");
  int64_t seconds = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), seconds);
  if (error != std::errc() || end != text.data() + text.size() || seconds < 1) {
    throw Error("{} must be a whole number of seconds above 0, not '{}'", name, text);
  }
  return std::chrono::seconds(std::min(seconds, kLongest));
}

std::string ReadToken(const fs::path& file) {
  if (IsTrue(Variable("HF_HUB_DISABLE_IMPLICIT_TOKEN").value_or(""))) return "";
  std::string token = Either("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN").value_or("");
  if (std::error_code ignored; token.empty() && exists(file, ignored)) {
    try {
      token = ReadTextFile(file);
    } catch (const Error& error) {  // A shared HF_HOME may hold another user's.
      LogWarning("Going on without a hub token: {}", error.what());
    }
  }
  std::erase_if(token, [](unsigned char letter) { return letter <= ' '; });
  return token;
}

}  // namespace

Settings ReadSettings() {
  const fs::path home =
      PathOr(Variable("HF_HOME"), PathOr(Variable("XDG_CACHE_HOME"), Home() / ".cache") / "huggingface");
  std::string endpoint = Variable("HF_ENDPOINT").value_or("https://huggingface.co");
  if (!endpoint.starts_with("https://") && !endpoint.starts_with("http://")) {
    throw Error("HF_ENDPOINT must start with https:// or http://");
  }
  while (endpoint.ends_with('/')) endpoint.pop_back();
  return {.endpoint = endpoint,
          .cache = PathOr(Either("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), home / "hub"),
          .token = ReadToken(PathOr(Variable("HF_TOKEN_PATH"), home / "token")),
          .offline = IsTrue(Either("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE").value_or("")),
          .metadata_timeout = Timeout("HF_HUB_ETAG_TIMEOUT"),
          .download_timeout = Timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
          .ca_file = Variable("SSL_CERT_FILE"),
          .ca_folder = Variable("SSL_CERT_DIR")};
}

}  // namespace winnow::hub
