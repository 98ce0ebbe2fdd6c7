#include "text/grammar/helper_main.h"

#include <malloc.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <unistd.h>
#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <new>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "base/error.h"
#include "text/grammar/protocol.h"
#include "text/grammar/serialization.h"

namespace winnow::grammar {
namespace {

constexpr int kSocket = STDIN_FILENO;

void Reply(Answer answer, std::string_view payload = {}) {
  answer.payload_bytes = payload.size();
  if (!Channel(kSocket).Send(AsBytes<Answer>({&answer, 1}), payload)) _exit(0);
}

// Nothing handles SIGPROF, so it ends the process.
void LimitCpuTime(std::chrono::microseconds time) {
  const itimerval timer{.it_value = {time.count() / 1'000'000, time.count() % 1'000'000}};
  setitimer(ITIMER_PROF, &timer, nullptr);
}

std::chrono::nanoseconds CpuTimeLeft() {
  itimerval timer{};
  getitimer(ITIMER_PROF, &timer);
  return std::chrono::seconds(timer.it_value.tv_sec) + std::chrono::microseconds(timer.it_value.tv_usec);
}

void Lower(int resource, rlim_t value) {
  rlimit limit{};
  getrlimit(resource, &limit);
  limit.rlim_cur = std::min(limit.rlim_cur, value);
  setrlimit(resource, &limit);
}

void Confine() {
  prctl(PR_SET_NAME, "winnow-grammar");
  std::ofstream("/proc/self/oom_score_adj") << 1000;  // A machine that is short of memory loses this before the server.
  std::thread([] {
    for (pollfd server{.fd = kSocket, .events = POLLRDHUP}; poll(&server, 1, -1) < 0;) {
    }
    _exit(0);
  }).detach();

  size_t data_pages = 0;
  std::ifstream statm("/proc/self/statm");
  for (int field = 0; field < 6; ++field) statm >> data_pages;
  Lower(RLIMIT_DATA, data_pages * getpagesize() + kMaxHelperBytes);
  Lower(RLIMIT_STACK, size_t{8} << 20);
  Lower(RLIMIT_CORE, 0);
  std::set_new_handler([] { _exit(kOutOfMemoryStatus); });
}

class Service {
 public:
  void Handle(const Call& call, const std::string& payload) {
    switch (call.kind) {
      case Call::Kind::kAddTokens:
        return AddTokens(payload);
      case Call::Kind::kStart:
        return Start(FromBytes<int32_t>(payload));
      case Call::Kind::kCompile:
        return Compile(payload);
      case Call::Kind::kLoad:
        return Load(call.grammar, payload);
      case Call::Kind::kMask:
        return Mask(call, FromBytes<int32_t>(payload));
      case Call::Kind::kDrop:
        if (matchers_.erase(call.matcher) > 0 && matchers_.empty()) malloc_trim(0);
        return Reply({});
    }
  }

 private:
  // Both are emptied when they pass this. The compiler's cache also keeps every source that it has seen, good or bad.
  static constexpr size_t kCacheBytes = size_t{128} << 20;

  void AddTokens(std::string_view bytes) {
    while (!bytes.empty()) {
      const uint32_t size = FromBytes<uint32_t>(bytes.substr(0, sizeof(uint32_t))).front();
      texts_.emplace_back(bytes.substr(sizeof(size), size));
      bytes.remove_prefix(sizeof(size) + size);
    }
    Reply({});
  }

  void Start(const std::vector<int32_t>& eos_tokens) {
    const std::vector<std::string> texts = std::exchange(texts_, {});
    tokens_.emplace(texts, xgrammar::VocabType::RAW, texts.size(), eos_tokens);
    compiler_.emplace(*tokens_, /*max_threads=*/1, /*cache_enabled=*/true, kCacheBytes);
    Reply({});
  }

  void Compile(const std::string& source) {
    constexpr size_t kEntryBytes = 4096;
    cached_bytes_ += source.size() + kEntryBytes;
    if (cached_bytes_ > kCacheBytes) {
      compiler_->ClearCache();
      cached_bytes_ = 0;
    }
    const xgrammar::CompiledGrammar grammar = compiler_->CompileStructuralTag(source);
    xgrammar::GrammarMatcher matcher(grammar);
    std::string answer = NextMask(matcher);
    Serialize(grammar, answer);
    Reply({}, answer);
    malloc_trim(0);
  }

  void Load(uint64_t id, const std::string& compiled) {
    if (cached_bytes_ > kCacheBytes) {
      grammars_.clear();  // A matcher holds on to its own.
      cached_bytes_ = 0;
    }
    cached_bytes_ += compiled.size();
    grammars_.insert_or_assign(id, Deserialize(compiled, *tokens_));
    Reply({});
  }

  void Mask(const Call& call, std::span<const int32_t> tokens) {
    if (!matchers_.contains(call.matcher)) {
      if (!grammars_.contains(call.grammar)) return Reply({Answer::Kind::kUnknownGrammar});
      matchers_.try_emplace(call.matcher, grammars_.at(call.grammar));
    }
    xgrammar::GrammarMatcher& matcher = matchers_.at(call.matcher);
    const auto start = std::chrono::steady_clock::now();
    Accept(tokens.first(tokens.size() - call.drafts), call, matcher);
    const int guessed = Accept(tokens.last(call.drafts), call, matcher);
    const std::string mask = NextMask(matcher);
    if (guessed > 0) matcher.Rollback(guessed);
    // Only a mask that seems slow is worth a system call, which tells whether the machine was merely busy.
    std::chrono::nanoseconds cost = std::chrono::steady_clock::now() - start;
    if (cost > std::chrono::milliseconds(1)) cost = std::min(cost, call.limit - CpuTimeLeft());
    Reply({.cost = cost}, mask);
  }

  // Returns how many tokens the grammar has taken.
  static int Accept(std::span<const int32_t> tokens, const Call& call, xgrammar::GrammarMatcher& matcher) {
    int taken = 0;
    for (const int32_t token : tokens) {
      // It would end the matcher, but drafts go on past it, and so does a request that ignores it.
      if (std::ranges::count(matcher.GetStopTokenIds(), token) > 0) continue;
      if (!matcher.AcceptToken(token)) throw Error("it refuses the token {}, which it allowed", token);
      if (++taken % 16 == 0) LimitCpuTime(call.limit);
    }
    return taken;
  }

  std::string NextMask(xgrammar::GrammarMatcher& matcher) const {
    int64_t words = xgrammar::GetBitmaskSize(tokens_->GetVocabSize());
    std::vector<uint32_t> mask(words);
    DLTensor tensor{
        .data = mask.data(), .device = {kDLCPU, 0}, .ndim = 1, .dtype = xgrammar::GetBitmaskDLType(), .shape = &words};
    matcher.FillNextTokenBitmask(&tensor);
    return std::string(AsBytes<uint32_t>(mask));
  }

  std::vector<std::string> texts_;  // Until the start.
  std::optional<xgrammar::TokenizerInfo> tokens_;
  std::optional<xgrammar::GrammarCompiler> compiler_;
  std::map<uint64_t, xgrammar::CompiledGrammar> grammars_;
  std::map<uint64_t, xgrammar::GrammarMatcher> matchers_;
  size_t cached_bytes_ = 0;  // A helper either compiles grammars or follows them.
};

}  // namespace

void RunHelper() {
  Confine();
  Service service;
  Channel channel(kSocket);
  for (Call call; channel.Receive(&call, sizeof(call));) {
    LimitCpuTime(call.limit);
    std::string payload(call.payload_bytes, '\0');
    if (!channel.Receive(payload.data(), payload.size())) break;
    try {
      service.Handle(call, payload);
    } catch (const std::exception& error) {
      Reply({Answer::Kind::kError}, fmt::format("{:.400}", error.what()));
    }
  }
  _exit(0);
}

}  // namespace winnow::grammar

// The library's hooks for its errors and warnings.
namespace xgrammar {

[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/, const std::string& message) {
  constexpr std::string_view kEndOfCondition = " is false: ";
  const size_t end = message.starts_with("Check failed") ? message.find(kEndOfCondition) : std::string::npos;
  throw winnow::Error("{}", end == std::string::npos ? message : message.substr(end + kEndOfCondition.size()));
}

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/, const std::string& message) {
  winnow::grammar::Reply({winnow::grammar::Answer::Kind::kWarning}, fmt::format("{:.200}", message));
}

}  // namespace xgrammar
