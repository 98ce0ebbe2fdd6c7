#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

// What a server and its grammar helpers say to each other: a Call and its payload, and then an Answer and its payload.
namespace winnow::grammar {

inline constexpr std::string_view kHelperCommand = "grammar-helper";
inline constexpr size_t kMaxHelperBytes = size_t{1} << 30;
inline constexpr int kOutOfMemoryStatus = 3;
inline constexpr std::chrono::milliseconds kLongestWork = std::chrono::seconds(20);

struct Call {
  enum class Kind : uint32_t {
    kAddTokens,  // Each token's size as a uint32_t, and then its text.
    kStart,      // The EOS tokens.
    kCompile,    // A structural tag. The answer is the first token's mask, and then the compiled grammar.
    kLoad,       // A compiled grammar.
    kMask,       // The output's new tokens, and then the drafts. The answer is the mask.
    kDrop,       // Frees a matcher.
  };

  Kind kind{};
  uint32_t drafts = 0;
  // Of CPU time, so that neither a busy machine nor a pause counts. Past it the kernel ends the helper. It starts anew
  // for every few tokens of kMask.
  std::chrono::milliseconds limit = kLongestWork;
  uint64_t grammar = 0;
  uint64_t matcher = 0;
  uint64_t payload_bytes = 0;
};

struct Answer {
  enum class Kind : uint64_t {
    kDone,
    kError,           // The payload says what is wrong with the grammar.
    kWarning,         // The same, but another answer follows.
    kUnknownGrammar,  // It must be loaded first.
  };

  Kind kind{};
  std::chrono::nanoseconds cost{};  // Of a mask, in CPU time.
  uint64_t payload_bytes = 0;
};

template <typename T>
std::string_view AsBytes(std::span<const T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

template <typename T>
std::vector<T> FromBytes(std::string_view bytes) {
  std::vector<T> values(bytes.size() / sizeof(T));
  bytes.copy(reinterpret_cast<char*>(values.data()), values.size() * sizeof(T));
  return values;
}

// One end of the socket between them, which it does not own. There is a round trip for each mask, so a message of the
// usual size takes one system call on each side.
class Channel {
 public:
  explicit Channel(int socket = -1) : socket_(socket) {}

  int socket() const { return socket_; }
  bool HasUnread() const { return begin_ < end_; }

  // These return false if the other side has gone.
  bool Send(std::string_view head, std::string_view payload) const;
  bool Receive(void* data, size_t bytes);

 private:
  int socket_;
  std::vector<char> buffer_;
  size_t begin_ = 0;
  size_t end_ = 0;
};

}  // namespace winnow::grammar
