#include "text/jinja/budget.h"

#include "base/cancellation.h"
#include "base/error.h"

namespace winnow::jinja {
namespace {

// Values are made and compared in too many places, operators and constructors among them, to be handed it.
thread_local Budget* current = nullptr;

}  // namespace

Budget::Budget(const Limits& limits) : limits_(limits), bytes_left_(limits.steps * kBytesPerStep) {
  WINNOW_CHECK(current == nullptr);
  current = this;
}

Budget::~Budget() { current = nullptr; }

void SpendOnBytes(size_t count) {
  if (current == nullptr) return;
  CancellationScope::Check();
  if (count > current->bytes_left_) throw Error("the template takes more than {} steps", current->limits_.steps);
  current->bytes_left_ -= count;
}

// At worst, all of `part` is compared at each place.
void SpendOnSearch(std::string_view text, std::string_view part) {
  if (part.size() > text.size()) return;
  SpendOnLooks((text.size() - part.size() + 1) * (1 + part.size() / Budget::kBytesPerStep));
}

void RequireRoomFor(size_t text_bytes) {
  if (current == nullptr || text_bytes <= current->limits_.text_bytes) return;
  throw Error("the template makes a text of more than {} bytes", current->limits_.text_bytes);
}

void Append(std::string_view piece, std::string& text) {
  SpendOnBytes(piece.size());
  RequireRoomFor(text.size() + piece.size());
  text += piece;
}

}  // namespace winnow::jinja
