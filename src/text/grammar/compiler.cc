#include "text/grammar/compiler.h"

#include <atomic>
#include <exception>
#include <list>
#include <map>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "base/task_pool.h"
#include "text/grammar/helper_pool.h"
#include "text/reply/parser.h"

namespace winnow::grammar {
namespace {

constexpr int kHelpers = 2;  // For quick work, and as many for slow.
constexpr std::chrono::milliseconds kQuickWork = std::chrono::seconds(1);
constexpr size_t kQuickSourceBytes = size_t{128} << 10;  // A longer one is not even tried there.

bool IsMarkup(std::string_view text) {
  return text == kThinkOpen || text == kThinkClose || kGlmCalls.HasInTag(text) || kDsmlCalls.HasInTag(text);
}

// The least recently used goes first.
class Cache {
 public:
  std::shared_ptr<const CompiledGrammar> Find(const std::string& source) {
    const auto found = places_.find(source);
    if (found == places_.end()) return nullptr;
    entries_.splice(entries_.end(), entries_, found->second);
    return found->second->grammar;
  }

  void Add(const std::string& source, std::shared_ptr<const CompiledGrammar> grammar) {
    constexpr size_t kMaxBytes = size_t{512} << 20;
    if (places_.contains(source)) return;
    const auto entry = entries_.insert(entries_.end(), {source, std::move(grammar)});
    places_[entry->source] = entry;
    for (bytes_ += entry->Bytes(); bytes_ > kMaxBytes; entries_.pop_front()) {
      bytes_ -= entries_.front().Bytes();
      places_.erase(entries_.front().source);
    }
  }

 private:
  struct Entry {
    size_t Bytes() const {
      return source.size() + grammar->serialized.size() + grammar->first_mask.size() * sizeof(uint32_t);
    }

    std::string source;
    std::shared_ptr<const CompiledGrammar> grammar;
  };

  std::list<Entry> entries_;
  std::unordered_map<std::string_view, std::list<Entry>::iterator> places_;
  size_t bytes_ = 0;
};

}  // namespace

std::shared_ptr<const HelperSetup> MakeHelperSetup(std::filesystem::path program, const Tokenizer& tokenizer,
                                                   int vocabulary, std::vector<int32_t> eos_tokens) {
  HelperSetup setup{.program = std::move(program), .eos_tokens = std::move(eos_tokens)};
  for (int32_t token = 0; token < vocabulary; ++token) {
    std::string_view text = tokenizer.TokenBytes(token);
    if (tokenizer.IsSpecial(token) && !IsMarkup(text)) text = {};  // XGrammar never allows a token that has no text.
    const auto size = static_cast<uint32_t>(text.size());
    setup.tokens.append(AsBytes<uint32_t>({&size, 1})).append(text);
  }
  return std::make_shared<const HelperSetup>(std::move(setup));
}

class Compiler::Job final : public Compilation {
 public:
  explicit Job(std::shared_ptr<const CompiledGrammar> grammar) : grammar_(std::move(grammar)) {}
  explicit Job(const std::string& source) : source_(std::make_shared<const std::string>(source)) {}

  const std::shared_ptr<const std::string>& source() const { return source_; }

  std::shared_ptr<const CompiledGrammar> Poll(const std::function<void()>& wake) override {
    const std::scoped_lock lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
    if (!grammar_) wakes_.push_back(wake);
    return grammar_;
  }

  void Finish(std::shared_ptr<const CompiledGrammar> grammar, std::exception_ptr failure) {
    std::unique_lock lock(mutex_);
    grammar_ = std::move(grammar);
    failure_ = std::move(failure);
    const std::vector<std::function<void()>> wakes = std::exchange(wakes_, {});
    lock.unlock();
    for (const auto& wake : wakes) wake();
  }

 private:
  std::shared_ptr<const std::string> source_;
  std::mutex mutex_;
  std::shared_ptr<const CompiledGrammar> grammar_;
  std::exception_ptr failure_;
  std::vector<std::function<void()>> wakes_;
};

class Compiler::Workshop : public std::enable_shared_from_this<Workshop> {
 public:
  Workshop(const std::shared_ptr<const HelperSetup>& setup, int vocabulary)
      : mask_bytes_((vocabulary + 31) / 32 * sizeof(uint32_t)),
        quick_{{kHelpers, setup, /*background=*/false}, kQuickWork},
        slow_{{kHelpers, setup, /*background=*/true}, kLongestWork} {}

  std::shared_ptr<Job> Find(const std::string& source) {
    const std::scoped_lock lock(mutex_);
    if (auto grammar = cache_.Find(source)) return std::make_shared<Job>(std::move(grammar));
    // Requests that come together share one job.
    std::weak_ptr<Job>& open = open_jobs_[std::hash<std::string>()(source)];
    if (auto job = open.lock(); job && *job->source() == source) return job;
    auto job = std::make_shared<Job>(source);
    open = job;
    Post(source.size() > kQuickSourceBytes ? slow_ : quick_, job);
    return job;
  }

 private:
  struct Lane {
    HelperPool helpers;
    std::chrono::milliseconds limit;
    TaskPool threads{kHelpers};
  };

  void Post(Lane& lane, const std::weak_ptr<Job>& job) {
    lane.threads.Post([workshop = weak_from_this(), &lane, job] {
      if (const auto self = workshop.lock()) self->Run(lane, job);
    });
  }

  void Run(Lane& lane, const std::weak_ptr<Job>& job) {
    std::shared_ptr<const std::string> source;
    if (const auto wanted = job.lock()) source = wanted->source();
    std::shared_ptr<const CompiledGrammar> grammar;
    std::exception_ptr failure;
    try {
      if (source) grammar = Build(lane, *source, job);
    } catch (const HelperEnded&) {
      if (&lane == &quick_) return Post(slow_, job);
      failure = std::current_exception();
    } catch (...) {
      failure = std::current_exception();
    }

    const std::shared_ptr<Job> wanted = job.lock();
    {
      const std::scoped_lock lock(mutex_);
      if (grammar) cache_.Add(*source, grammar);
      std::erase_if(open_jobs_,
                    [&](const auto& entry) { return entry.second.expired() || entry.second.lock() == wanted; });
    }
    if (wanted) wanted->Finish(std::move(grammar), std::move(failure));
  }

  std::shared_ptr<const CompiledGrammar> Build(Lane& lane, const std::string& source, const std::weak_ptr<Job>& job) {
    const HelperPool::Lease slot = lane.helpers.Take();
    const std::scoped_lock lock(slot->mutex);
    const std::string answer =
        slot->helper.Run({.kind = Call::Kind::kCompile, .limit = lane.limit}, source, [&] { return job.expired(); })
            .payload;
    return std::make_shared<const CompiledGrammar>(CompiledGrammar{
        ++last_id_, FromBytes<uint32_t>(std::string_view(answer).substr(0, mask_bytes_)), answer.substr(mask_bytes_)});
  }

  const size_t mask_bytes_;
  std::atomic<uint64_t> last_id_ = 0;
  Lane quick_;
  Lane slow_;

  std::mutex mutex_;  // Guards the members after it.
  Cache cache_;
  std::map<size_t, std::weak_ptr<Job>> open_jobs_;  // By their source's hash.
};

Compiler::Compiler(const std::shared_ptr<const HelperSetup>& setup, int vocabulary)
    : workshop_(std::make_shared<Workshop>(setup, vocabulary)) {}

Compiler::~Compiler() = default;

std::shared_ptr<Compilation> Compiler::Compile(const std::string& source) const { return workshop_->Find(source); }

}  // namespace winnow::grammar
