// An input is a header and, as a second part, an index. One that does not start with a brace is a whole file.

#include "checkpoint/safetensors.h"

#include <string>

#include "fuzz/target.h"
#include "support/files.h"

namespace winnow::test {
namespace {

// A sanitizer sees nothing within a mapped page, so a tensor shows that it is in the data by holding nothing else.
constexpr std::byte kFill{0xAB};
constexpr size_t kDataBytes = 256;

std::string FileWith(std::string_view header) {
  const uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof(size))
      .append(header)
      .append(kDataBytes, static_cast<char>(kFill));
}

}  // namespace

void Fuzz(std::string_view input) {
  static const TempFolder folder;
  const bool whole = !input.starts_with('{');
  folder.Write(kSingleWeightFile, whole ? std::string(input) : FileWith(PopPart(input)));
  std::filesystem::remove(folder.path() / kWeightIndex);
  if (!whole && !input.empty()) folder.Write(kWeightIndex, input);
  try {
    const TensorFiles files(folder.path());
    for (const auto& [name, tensor] : files.tensors()) {
      WINNOW_CHECK(whole || std::ranges::all_of(std::span(tensor.data, tensor.Bytes()),
                                                [](std::byte byte) { return byte == kFill; }));
      if (tensor.WidensToFloat()) WINNOW_CHECK(tensor.ToFloats().size() == tensor.Elements());
    }
  } catch (const Error& error) {
    WINNOW_CHECK(std::string_view(error.what()).find(folder.path().native()) != std::string_view::npos);
  }
}

}  // namespace winnow::test
