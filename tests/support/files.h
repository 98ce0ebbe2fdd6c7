#pragma once

#include <filesystem>
#include <string_view>

// Tests run in the repository's root.
namespace winnow::test {

inline constexpr const char* kTinyModel = "models/tiny-glm-dsa";
inline constexpr const char* kExpectedValues = "tests/data/expected.json";

// Other people's configs and templates, which are not in the repository. Tests that need them skip if this is absent.
inline constexpr const char* kSharedFolder = "../shared";

// A fresh folder, removed with its contents.
class TempFolder {
 public:
  TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder();

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path Write(const std::filesystem::path& name, std::string_view contents) const;

 private:
  std::filesystem::path path_;
};

}  // namespace winnow::test
