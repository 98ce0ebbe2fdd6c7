#include "text/grammar/compiler.h"

#include <array>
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

constexpr int kHelpers = 2;  // In each lane.
// Open requests hold on to their grammars, whether or not the cache does.
constexpr size_t kMaxLiveBytes = size_t{8} << 30;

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

class Compiler::Impl : public std::enable_shared_from_this<Impl> {
 public:
  Impl(const std::shared_ptr<const HelperSetup>& setup, int vocabulary)
      : mask_bytes_((vocabulary + 31) / 32 * sizeof(uint32_t)),
        lanes_{{{{kHelpers, setup, /*background=*/false}, std::chrono::milliseconds(250)},
                {{kHelpers, setup, /*background=*/false}, std::chrono::seconds(2)},
                {{kHelpers, setup, /*background=*/true}, kLongestWork}}} {}

  std::shared_ptr<Job> Find(const std::string& source) {
    const std::scoped_lock lock(mutex_);
    if (auto grammar = cache_.Find(source)) return std::make_shared<Job>(std::move(grammar));
    // Requests that come together share one job.
    std::weak_ptr<Job>& open = open_jobs_[std::hash<std::string>()(source)];
    if (auto job = open.lock(); job && *job->source() == source) return job;
    auto job = std::make_shared<Job>(source);
    open = job;
    Enqueue(0, job);
    return job;
  }

 private:
  struct Lane {
    HelperPool helpers;
    std::chrono::milliseconds limit;
    std::multimap<size_t, std::weak_ptr<Job>> queue;  // The shortest source first.
    TaskPool threads{kHelpers};
  };

  // Under the mutex.
  void Enqueue(size_t lane, const std::shared_ptr<Job>& job) {
    lanes_[lane].queue.emplace(job->source()->size(), job);
    lanes_[lane].threads.Post([impl = weak_from_this(), lane] {
      if (const auto self = impl.lock()) self->RunNext(lane);
    });
  }

  void RunNext(size_t lane) {
    std::unique_lock lock(mutex_);
    const std::weak_ptr<Job> job = lanes_[lane].queue.extract(lanes_[lane].queue.begin()).mapped();
    lock.unlock();

    std::shared_ptr<const std::string> source;
    if (const auto wanted = job.lock()) source = wanted->source();
    std::shared_ptr<const CompiledGrammar> grammar;
    std::exception_ptr failure;
    bool moves_on = false;
    try {
      if (source) grammar = Build(lanes_[lane], *source, job);
    } catch (const LimitReached&) {
      moves_on = lane + 1 < lanes_.size();
      failure = std::current_exception();
    } catch (...) {
      failure = std::current_exception();
    }

    const std::shared_ptr<Job> wanted = job.lock();
    lock.lock();
    if (wanted && moves_on) return Enqueue(lane + 1, wanted);
    if (grammar) cache_.Add(*source, grammar);
    std::erase_if(open_jobs_,
                  [&](const auto& entry) { return entry.second.expired() || entry.second.lock() == wanted; });
    lock.unlock();
    if (wanted) wanted->Finish(std::move(grammar), std::move(failure));
  }

  std::shared_ptr<const CompiledGrammar> Build(Lane& lane, const std::string& source, const std::weak_ptr<Job>& job) {
    if (*live_bytes_ > kMaxLiveBytes) throw Overloaded("Too many large grammars are in use. Try again later.");
    const HelperPool::Lease slot = lane.helpers.Take();
    const std::scoped_lock lock(slot->mutex);
    const auto run = [&] {
      return slot->helper.Run({.kind = Call::Kind::kCompile, .limit = lane.limit}, source,
                              [&] { return job.expired(); });
    };
    std::string answer;
    try {
      answer = run().payload;
    } catch (const HelperLost&) {
      if (job.expired()) throw;
      answer = run().payload;
    }
    const size_t bytes = answer.size();
    *live_bytes_ += bytes;
    return {new CompiledGrammar{++last_id_, FromBytes<uint32_t>(std::string_view(answer).substr(0, mask_bytes_)),
                                answer.substr(mask_bytes_)},
            [live = live_bytes_, bytes](const CompiledGrammar* grammar) {
              *live -= bytes;
              delete grammar;
            }};
  }

  const size_t mask_bytes_;
  const std::shared_ptr<std::atomic<size_t>> live_bytes_ = std::make_shared<std::atomic<size_t>>();
  std::atomic<uint64_t> last_id_ = 0;
  std::array<Lane, 3> lanes_;

  std::mutex mutex_;  // Guards the lanes' queues, and the members after it.
  Cache cache_;
  std::map<size_t, std::weak_ptr<Job>> open_jobs_;  // By their source's hash.
};

Compiler::Compiler(const std::shared_ptr<const HelperSetup>& setup, int vocabulary)
    : impl_(std::make_shared<Impl>(setup, vocabulary)) {}

Compiler::~Compiler() = default;

std::shared_ptr<Compilation> Compiler::Compile(const std::string& source) const { return impl_->Find(source); }

}  // namespace winnow::grammar
