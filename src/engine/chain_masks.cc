#include "engine/chain_masks.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <exception>
#include <limits>
#include <mutex>
#include <system_error>
#include <utility>
#include <vector>

#include "base/error.h"
#include "engine/token_mask.h"

namespace winnow {

struct ChainMasks::Shared {
  using Lock = std::unique_lock<std::mutex>;
  using Mask = std::vector<uint32_t>;

  bool IsComplete() const {
    if (failure || masks.size() > drafts.size()) return true;
    if (masks.empty()) return false;
    // The sample cannot equal a draft that its mask forbids, so the links from that draft on will be rejected.
    return !Allows(masks.back(), drafts[masks.size() - 1]);
  }

  // The source runs unlocked, on copies.
  void BuildNext(Lock& lock) {
    shown_output.insert(shown_output.end(), output.begin() + std::ssize(shown_output), output.end());
    const std::vector<int32_t> shown_drafts(drafts.begin(), drafts.begin() + std::ssize(masks));
    building = true;
    outdated = false;
    lock.unlock();

    const Clock::time_point start = Clock::now();
    Mask mask(words);
    std::exception_ptr thrown;
    try {
      source->Allow(shown_output, shown_drafts, mask);
    } catch (...) {
      thrown = std::current_exception();
    }

    lock.lock();
    building = false;
    cost += Clock::now() - start;
    failure = thrown;
    if (!outdated) masks.push_back(std::move(mask));
  }

  void Build() {
    for (Lock lock(mutex);;) {
      changed.wait(lock, [this] { return closed || !IsComplete(); });
      if (closed) return;
      BuildNext(lock);
      changed.notify_all();
      if (!closed && wake) wake();
    }
  }

  const std::shared_ptr<MaskSource> source;
  const int words;
  const std::function<void()> wake;
  std::vector<int32_t> shown_output;  // Only for the thread that builds.

  std::mutex mutex;  // Guards the members after it.
  std::condition_variable changed;
  std::vector<int32_t> output;
  std::vector<int32_t> drafts;
  std::deque<Mask> masks;  // Number j is for the token after the output and j drafts.
  std::exception_ptr failure;
  Clock::duration cost{};
  bool building = false;
  bool outdated = false;  // The one being built is for a chain that is gone.
  bool closed = false;
};

ChainMasks::ChainMasks(std::shared_ptr<MaskSource> source, int vocabulary, std::function<void()> wake)
    : shared_(new Shared{std::move(source), Masks::Words(vocabulary), std::move(wake)}) {
  Shared::Lock lock(shared_->mutex);
  shared_->BuildNext(lock);
}

ChainMasks::~ChainMasks() {
  if (!builder_.joinable()) return;
  Shared::Lock lock(shared_->mutex);
  shared_->closed = true;
  shared_->changed.notify_all();
  if (shared_->building) {
    builder_.detach();
  } else {
    lock.unlock();
    builder_.join();
  }
}

void ChainMasks::Follow(std::span<const int32_t> output, std::span<const int32_t> drafts) {
  Shared& shared = *shared_;
  const std::scoped_lock lock(shared.mutex);
  const auto gained = output.subspan(shared.output.size());
  std::vector<int32_t> links(gained.begin(), gained.end());
  links.insert(links.end(), drafts.begin(), drafts.end());
  const size_t holding = 1 + (std::ranges::mismatch(shared.drafts, links).in1 - shared.drafts.begin());

  const size_t built = shared.masks.size();
  shared.outdated |= built >= holding || built < gained.size();
  shared.masks.resize(std::min(built, holding));
  shared.masks.erase(shared.masks.begin(),
                     shared.masks.begin() + std::min(std::ssize(gained), std::ssize(shared.masks)));
  shared.output.insert(shared.output.end(), gained.begin(), gained.end());
  shared.drafts.assign(drafts.begin(), drafts.end());
  shared.cost = {};

  shared.changed.notify_all();
  if (builder_.joinable() || shared.IsComplete()) return;
  try {
    builder_ = std::thread(&Shared::Build, shared_);
  } catch (const std::system_error& error) {
    shared.failure = std::make_exception_ptr(Error("Cannot start a thread for the token masks: {}", error.what()));
  }
}

ChainMasks::Status ChainMasks::Await(Clock::time_point deadline) const {
  Shared& shared = *shared_;
  Shared::Lock lock(shared.mutex);
  if (deadline != Clock::time_point()) shared.changed.wait_until(lock, deadline, [&] { return shared.IsComplete(); });
  return {.links = shared.failure ? std::numeric_limits<int>::max() : static_cast<int>(shared.masks.size()),
          .complete = shared.IsComplete(),
          .cost = shared.cost};
}

void ChainMasks::CopyTo(int first_link, int count, int first_sample, Masks& masks) const {
  Shared& shared = *shared_;
  const std::scoped_lock lock(shared.mutex);
  if (shared.failure) std::rethrow_exception(shared.failure);
  for (int i = 0; i < count && first_link + i < std::ssize(shared.masks); ++i) {
    const Shared::Mask& mask = shared.masks[first_link + i];
    masks.index[first_sample + i] = static_cast<int32_t>(masks.bits.size() / mask.size());
    masks.bits.insert(masks.bits.end(), mask.begin(), mask.end());
  }
}

}  // namespace winnow
