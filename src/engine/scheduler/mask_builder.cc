#include "engine/scheduler/mask_builder.h"

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <limits>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "base/task_pool.h"
#include "engine/token_mask.h"

namespace winnow {
namespace {

using Mask = std::vector<uint32_t>;

TaskPool& Builders(bool quick) {
  // Never destroyed, since a task that is under way when the program ends may still post another.
  static auto* const for_quick = new TaskPool(std::clamp(static_cast<int>(std::thread::hardware_concurrency()), 4, 16));
  static auto* const for_slow = new TaskPool(4);
  return quick ? *for_quick : *for_slow;
}

// The choices of a request are submitted one after another, and may wait in their thousands with the same first mask.
std::shared_ptr<const Mask> Intern(Mask mask) {
  thread_local std::weak_ptr<const Mask> last;
  std::shared_ptr<const Mask> shared = last.lock();
  if (!shared || *shared != mask) last = shared = std::make_shared<const Mask>(std::move(mask));
  return shared;
}

}  // namespace

struct MaskBuilder::Chain : std::enable_shared_from_this<Chain> {
  using Lock = std::unique_lock<std::mutex>;

  Chain(std::shared_ptr<MaskSource> its_source, int vocabulary, std::function<void()> its_wake)
      : source(std::move(its_source)), words(Masks::Words(vocabulary)), wake(std::move(its_wake)) {}

  bool IsComplete() const {
    if (failure || masks.size() > drafts.size()) return true;
    if (masks.empty()) return false;
    // The sample cannot equal a draft that its mask forbids, so the rows from that draft on will be rejected.
    return !Allows(*masks.back(), drafts[masks.size() - 1]);
  }

  // The source runs unlocked, on copies. Returns false if it was to be quick, and could not be.
  bool BuildNext(Lock& lock, bool quick) {
    shown_output.insert(shown_output.end(), output.begin() + std::ssize(shown_output), output.end());
    const std::vector<int32_t> shown_drafts(drafts.begin(), drafts.begin() + std::ssize(masks));
    outdated = false;
    lock.unlock();

    const Clock::time_point start = Clock::now();
    std::shared_ptr<const Mask> built;
    std::exception_ptr thrown;
    try {
      Mask mask(words);
      if (!quick) source->Allow(shown_output, shown_drafts, mask);
      if (!quick || source->TryAllow(shown_output, shown_drafts, mask)) built = Intern(std::move(mask));
    } catch (...) {
      thrown = std::current_exception();
    }

    lock.lock();
    cost += Clock::now() - start;
    failure = thrown;
    if (built && !outdated) masks.push_back(built);
    return built || failure;
  }

  void Post(bool quick) {
    Builders(quick).Post([self = shared_from_this(), quick] { self->Build(quick); });
  }

  void Build(bool quick) {
    Lock lock(mutex);
    while (!closed && !IsComplete()) {
      if (!BuildNext(lock, quick)) return Post(/*quick=*/false);
      changed.notify_all();
      if (!closed && wake) wake();
    }
    is_posted = false;
  }

  const std::shared_ptr<MaskSource> source;
  const int words;
  const std::function<void()> wake;
  std::vector<int32_t> shown_output;  // Only for the thread that builds.

  std::mutex mutex;  // Guards the members after it.
  std::condition_variable changed;
  std::vector<int32_t> output;
  std::vector<int32_t> drafts;
  std::vector<std::shared_ptr<const Mask>> masks;  // Number j is for the token after the output and j drafts.
  std::exception_ptr failure;
  Clock::duration cost{};
  bool is_posted = false;
  bool outdated = false;  // The one being built is for a chain that is gone.
  bool closed = false;
};

MaskBuilder::MaskBuilder(std::shared_ptr<MaskSource> source, int vocabulary, std::function<void()> wake)
    : chain_(std::make_shared<Chain>(std::move(source), vocabulary, std::move(wake))) {
  Builders(/*quick=*/true);  // If threads cannot be started, that fails this request and not the engine.
  Chain::Lock lock(chain_->mutex);
  chain_->BuildNext(lock, /*quick=*/false);
}

MaskBuilder::~MaskBuilder() {
  const std::scoped_lock lock(chain_->mutex);
  chain_->closed = true;
}

void MaskBuilder::Follow(std::span<const int32_t> output, std::span<const int32_t> drafts) {
  Chain& chain = *chain_;
  const std::scoped_lock lock(chain.mutex);
  const auto gained = output.subspan(chain.output.size());
  std::vector<int32_t> rows(gained.begin(), gained.end());
  rows.insert(rows.end(), drafts.begin(), drafts.end());
  const size_t holding = 1 + (std::ranges::mismatch(chain.drafts, rows).in1 - chain.drafts.begin());

  const size_t built = chain.masks.size();
  chain.outdated |= built >= holding || built < gained.size();
  chain.masks.resize(std::min(built, holding));
  chain.masks.erase(chain.masks.begin(), chain.masks.begin() + std::min(std::ssize(gained), std::ssize(chain.masks)));
  chain.output.insert(chain.output.end(), gained.begin(), gained.end());
  chain.drafts.assign(drafts.begin(), drafts.end());
  chain.cost = {};
  if (!chain.IsComplete() && !std::exchange(chain.is_posted, true)) chain.Post(/*quick=*/true);
}

MaskBuilder::Status MaskBuilder::Await(Clock::time_point deadline) const {
  Chain& chain = *chain_;
  Chain::Lock lock(chain.mutex);
  if (deadline != Clock::time_point()) chain.changed.wait_until(lock, deadline, [&] { return chain.IsComplete(); });
  return {.rows = chain.failure ? std::numeric_limits<int>::max() : static_cast<int>(chain.masks.size()),
          .complete = chain.IsComplete(),
          .cost = chain.cost};
}

void MaskBuilder::CopyTo(int first_row, int count, int first_sample, Masks& masks) const {
  Chain& chain = *chain_;
  const std::scoped_lock lock(chain.mutex);
  if (chain.failure) std::rethrow_exception(chain.failure);
  for (int i = 0; i < count && first_row + i < std::ssize(chain.masks); ++i) {
    const Mask& mask = *chain.masks[first_row + i];
    masks.index[first_sample + i] = static_cast<int32_t>(masks.bits.size() / mask.size());
    masks.bits.insert(masks.bits.end(), mask.begin(), mask.end());
  }
}

}  // namespace winnow
