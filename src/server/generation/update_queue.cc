#include "server/generation/update_queue.h"

#include <utility>

namespace winnow {
namespace {

constexpr int64_t kItemBytes = sizeof(UpdateQueue::Item) + 64;
constexpr int64_t kChoiceBytes = 1024;           // Its decoder and its sum.
constexpr size_t kSmallBytes = size_t{1} << 20;  // Such a reply goes on however much the others hold.

int64_t ResultBytes(const Update& update) {
  constexpr size_t kTokenBytes = 16;  // With its text, raw and parsed.
  constexpr size_t kAllocationBytes = 16;
  size_t bytes = update.tokens.size() * kTokenBytes;
  for (const auto* list : {&update.logprobs, &update.prompt_logprobs}) {
    for (const Logprobs& each : *list)
      bytes += sizeof(each) + kAllocationBytes + each.top.capacity() * sizeof(TokenLogprob);
  }
  return static_cast<int64_t>(bytes);
}

}  // namespace

UpdateQueue::UpdateQueue(Backlog::Share& share, bool are_kept, std::function<void()> wake)
    : share_(share), backlog_(share.backlog()), are_kept_(are_kept), wake_(std::move(wake)) {}

void UpdateQueue::Put(size_t choice, Update update) {
  const std::scoped_lock lock(mutex_);
  if (!wake_) return;
  if (update.finish_reason) {
    share_.EndChoice();
    Count(kChoiceBytes);
  }
  if (failure_) return;
  Count(kItemBytes + ResultBytes(update));
  items_.push_back({choice, std::move(update), Clock::now()});
  if (bytes_ > kMaxBytes) {
    failure_ = std::make_exception_ptr(FieldError(
        "n", "Over {} MiB of the reply is waiting to be sent. Ask for fewer choices, tokens or logprobs, or {}.",
        kMaxBytes >> 20, are_kept_ ? "for a stream" : "read it faster"));
  } else if (bytes_ > kSmallBytes && backlog_.result_bytes > Backlog::kMaxResultBytes) {
    failure_ = std::make_exception_ptr(Overloaded("Too many large replies are waiting to be sent. Try again later."));
  }
  if (items_.size() == 1 || failure_) wake_();
}

void UpdateQueue::Wake() {
  const std::scoped_lock lock(mutex_);
  if (wake_) wake_();
}

std::optional<UpdateQueue::Item> UpdateQueue::Take() {
  const std::scoped_lock lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
  if (items_.empty()) return std::nullopt;
  Item item = std::move(items_.front());
  items_.pop_front();
  Count(-kItemBytes - (are_kept_ ? 0 : ResultBytes(item.update)));
  return item;
}

void UpdateQueue::Close() {
  const std::scoped_lock lock(mutex_);
  wake_ = nullptr;
  items_.clear();
  Count(-static_cast<int64_t>(bytes_));
}

void UpdateQueue::Count(int64_t bytes) {
  bytes_ += bytes;
  backlog_.result_bytes += bytes;
}

}  // namespace winnow
