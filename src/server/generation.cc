#include "server/generation.h"

#include <iterator>
#include <mutex>
#include <span>
#include <utility>

#include "base/error.h"
#include "server/leash.h"

namespace winnow {
namespace {

Backlog::Share TakeShare(Backlog& backlog, const GenerationRequest& request) {
  size_t tokens = 0;
  for (const std::vector<int32_t>& prompt : request.prompts) tokens += prompt.size() * request.n;
  return {backlog, request.prompts.size() * request.n, tokens, request.n > 1 ? "n" : "prompt"};
}

// Each choice has a matcher of its own, which for some grammars is very large.
void AddMasks(const std::shared_ptr<const TokenRules>& rules, const Tokenizer* tokenizer,
              std::span<Request> requests) try {
  Leash().Run([&] {
    for (Request& request : requests) request.mask_source = MakeMasks(rules, tokenizer, request.prompt);
  });
} catch (const Error& error) {
  throw FieldError("n", "The grammar cannot be followed for n = {}: {}", requests.size(), error.what());
}

}  // namespace

class Generation::Mailbox {
 public:
  struct Letter {
    size_t choice;
    Update update;
    Clock::time_point when;
  };

  explicit Mailbox(std::function<void()> wake) : wake_(std::move(wake)) {}

  void Put(size_t choice, Update update) {
    const std::scoped_lock lock(mutex_);
    if (!wake_) return;
    letters_.push_back({choice, std::move(update), Clock::now()});
    if (letters_.size() == 1) wake_();
  }

  std::vector<Letter> Take() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(letters_, {});
  }

  void Close() {
    const std::scoped_lock lock(mutex_);
    wake_ = nullptr;
  }

 private:
  std::mutex mutex_;
  std::function<void()> wake_;
  std::vector<Letter> letters_;
};

Generation::Generation(ServedModel& model, GenerationRequest request, std::function<void()> wake)
    : model_(model),
      request_(std::move(request)),
      share_(TakeShare(model.backlog(), request_)),
      mailbox_(std::make_shared<Mailbox>(std::move(wake))) {
  if (!request_.rules.IsEmpty()) rules_ = std::make_shared<const TokenRules>(request_.rules);
  std::vector<Request> requests;
  for (const std::vector<int32_t>& prompt : request_.prompts) {
    usage_.prompt_tokens += std::ssize(prompt);
    for (int i = 0; i < request_.n; ++i) requests.push_back(AddChoice(static_cast<int>(requests.size())));
  }
  if (rules_) AddMasks(rules_, model_.tokenizer(), requests);
  try {
    for (size_t i = 0; i < requests.size(); ++i) {
      choices_[i].id = model_.engine().Submit(
          std::move(requests[i]), [mailbox = mailbox_, i](Update update) { mailbox->Put(i, std::move(update)); });
    }
  } catch (...) {
    Abandon();
    throw;
  }
}

Generation::~Generation() { Abandon(); }

Request Generation::AddChoice(int index) {
  Request request = request_.settings;
  request.prompt = request_.prompts[index / request_.n];
  request.choice = index % request_.n;
  const auto prompt_tokens = static_cast<int>(request.prompt.size());
  const int room = model_.info().max_model_len - prompt_tokens;
  if (!request.max_tokens && request_.default_max_tokens < room) request.max_tokens = request_.default_max_tokens;
  model_.engine().Validate(request);
  if (const int most = request.max_tokens.value_or(room); request_.rules.min_tokens > most) {
    throw FieldError("min_tokens", "min_tokens must be at most the limit of {} tokens, not {}", most,
                     request_.rules.min_tokens);
  }

  const ChoiceHistory history{
      .arrived = request_.arrived, .prompt_tokens = prompt_tokens, .max_tokens = request.max_tokens.value_or(room)};
  choices_.push_back({ChoiceDecoder(request_, index, model_.tokenizer()), history});
  return request;
}

std::vector<ChoiceEvent> Generation::Poll() {
  std::vector<ChoiceEvent> events;
  for (Mailbox::Letter& letter : mailbox_->Take()) {
    Choice& choice = choices_[letter.choice];
    // The engine runs on for a step or two after a stop string.
    if (choice.id) events.push_back(Advance(choice, std::move(letter.update), letter.when));
  }
  return events;
}

ChoiceEvent Generation::Advance(Choice& choice, Update update, Clock::time_point when) {
  if (update.finish_reason == FinishReason::kError || update.finish_reason == FinishReason::kCancelled) {
    End(choice, FinishReason::kError);
    throw Error("Generation failed: {}", update.error.empty() ? "the engine has stopped" : update.error);
  }
  ChoiceHistory& history = choice.history;
  history.scheduled = update.first_scheduled;
  const int cached_tokens = update.cached_tokens;
  ChoiceEvent event = choice.decoder.Decode(std::move(update));
  if (event.first && event.index % request_.n == 0) usage_.cached_tokens += cached_tokens;

  if (!event.tokens.empty()) {
    model_.metrics().ObserveTokens(history, when);
    if (!history.first_token) history.first_token = when;
  }
  history.last_update = when;
  history.generation_tokens += static_cast<int>(event.tokens.size());
  usage_.completion_tokens += std::ssize(event.tokens);
  usage_.reasoning_tokens += event.reasoning_tokens;
  if (event.finish) End(choice, event.finish->reason);
  return event;
}

void Generation::End(Choice& choice, FinishReason reason) {
  if (!choice.id) return;
  model_.engine().Cancel(*choice.id);  // Does nothing if it was the engine that ended it.
  choice.id.reset();
  ++finished_choices_;
  model_.metrics().ObserveFinish(choice.history, reason);
}

void Generation::Abandon() {
  mailbox_->Close();
  for (Choice& choice : choices_) End(choice, FinishReason::kCancelled);
}

}  // namespace winnow
