#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace winnow::jinja {

struct Limits {
  int64_t steps = 0;
  size_t text_bytes = 0;  // Of any one string, and of the output.
};

// While it lives, this thread's work on values counts against `limits`. Without one, the functions below are free.
class Budget {
 public:
  // A step is an expression, a statement or a new value. Smaller work counts by what it costs beside those, so that
  // steps bound both time and memory.
  static constexpr size_t kBytesPerStep = 64;  // Copied, searched or allocated.
  static constexpr size_t kLooksPerStep = 8;   // At a character, or at a value to compare it.

  explicit Budget(const Limits& limits);
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget();

 private:
  friend void SpendOnBytes(size_t count);
  friend void RequireRoomFor(size_t text_bytes);

  Limits limits_;
  size_t bytes_left_;
};

// These throw Error past a limit.
void SpendOnBytes(size_t count);
inline void SpendOnLooks(size_t count) { SpendOnBytes(count * (Budget::kBytesPerStep / Budget::kLooksPerStep)); }
inline void SpendSteps(size_t count) { SpendOnBytes(count * Budget::kBytesPerStep); }
void SpendOnSearch(std::string_view text, std::string_view part);
void RequireRoomFor(size_t text_bytes);

// For text that can outgrow what it is made from.
void Append(std::string_view piece, std::string& text);

}  // namespace winnow::jinja
