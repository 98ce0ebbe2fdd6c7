#include "server/generation/generation.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/cancellation.h"
#include "base/error.h"

namespace winnow {
namespace {

Backlog::Share TakeShare(Backlog& backlog, const GenerationRequest& request) {
  size_t tokens = request.other_bytes / sizeof(int32_t);
  for (const std::vector<int32_t>& prompt : request.prompts) tokens += prompt.size() * request.n;
  return {backlog, request.prompts.size() * request.n, tokens, request.n > 1 ? "n" : "prompt"};
}

void KeepEarlier(std::optional<Clock::time_point> time, std::optional<Clock::time_point>& earliest) {
  if (time && (!earliest || time < earliest)) earliest = time;
}

}  // namespace

Generation::Generation(ServedModel& model, GenerationRequest request, std::function<void()> wake)
    : model_(model),
      request_(std::move(request)),
      share_(TakeShare(model.backlog(), request_)),
      update_queue_(std::make_shared<UpdateQueue>(share_, /*are_kept=*/!request_.stream, std::move(wake))) {
  for (const std::vector<int32_t>& prompt : request_.prompts) {
    CancellationScope::Check();
    const Request first = ChoiceRequest(static_cast<int>(choices_.size()));
    model_.engine().Validate(first);
    const auto prompt_tokens = static_cast<int>(prompt.size());
    const int most = first.max_tokens.value_or(model_.info().max_model_len - prompt_tokens);
    if (request_.rules.min_tokens > most) {
      throw FieldError("min_tokens", "min_tokens must be at most the limit of {} tokens, not {}", most,
                       request_.rules.min_tokens);
    }
    usage_.prompt_tokens += prompt_tokens;
    for (int i = 0; i < request_.n; ++i) {
      choices_.push_back({ChoiceDecoder(request_, static_cast<int>(choices_.size()), model_.tokenizer()),
                          {.arrived = request_.arrived, .prompt_tokens = prompt_tokens, .max_tokens = most}});
    }
  }
}

Generation::~Generation() {
  Abandon();
  if (finished_choices_ == 0) return;  // It never started.
  GenerationSummary summary{usage_.prompt_tokens, usage_.cached_tokens, usage_.completion_tokens};
  summary.finish = worst_finish_;
  int longest = 0;
  for (const Choice& choice : choices_) {
    KeepEarlier(choice.history.scheduled, summary.scheduled);
    KeepEarlier(choice.history.first_token, summary.first_token);
    longest = std::max(longest, choice.history.generation_tokens);
  }
  if (worst_finish_ != FinishReason::kError) model_.metrics().ObserveLongestChoice(longest);
  if (request_.record) request_.record->set_generation(summary);
}

Request Generation::ChoiceRequest(int index) const {
  Request request = request_.settings;
  request.prompt = request_.prompts[index / request_.n];
  request.choice = index % request_.n;
  const int room = model_.info().max_model_len - static_cast<int>(request.prompt.size());
  if (!request.max_tokens && request_.default_max_tokens < room) request.max_tokens = request_.default_max_tokens;
  return request;
}

bool Generation::TakeGrammar() try {
  auto compiled = request_.grammar->compilation->Poll([update_queue = std::weak_ptr(update_queue_)] {
    if (const auto open = update_queue.lock()) open->Wake();
  });
  if (!compiled) return false;
  request_.rules.grammar = std::make_shared<grammar::RequestGrammar>();
  request_.rules.grammar->helpers = model_.matchers();
  request_.rules.grammar->compiled = std::move(compiled);
  request_.grammar.reset();
  return true;
} catch (const Overloaded&) {
  throw;
} catch (const Error& error) {
  const std::string& field = request_.grammar->field;
  throw FieldError(field, "{} cannot be made into a grammar: {}", field, error.what());
}

bool Generation::Start() {
  if (request_.grammar && !TakeGrammar()) return false;
  const auto rules = request_.rules.IsEmpty() ? nullptr : std::make_shared<const TokenRules>(request_.rules);
  try {
    for (size_t i = 0; i < choices_.size(); ++i) {
      Request request = ChoiceRequest(static_cast<int>(i));
      if (rules) request.mask_source = MakeMasks(rules, model_.tokenizer(), request.prompt);
      choices_[i].id = model_.engine().Submit(std::move(request), [update_queue = update_queue_, i](Update update) {
        update_queue->Put(i, std::move(update));
      });
    }
  } catch (...) {
    Abandon();
    throw;
  }
  return true;
}

std::optional<ChoiceEvent> Generation::Next() {
  while (std::optional<UpdateQueue::Item> item = update_queue_->Take()) {
    Choice& choice = choices_[item->choice];
    // The engine runs on for a step or two after a stop string.
    if (choice.id) return Advance(choice, std::move(item->update), item->when);
  }
  return std::nullopt;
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
  worst_finish_ = std::max(worst_finish_, reason);
  if (reason == FinishReason::kCancelled) choice.history.last_update = Clock::now();
  model_.metrics().ObserveFinish(choice.history, reason);
}

void Generation::Abandon() {
  update_queue_->Close();
  for (Choice& choice : choices_) End(choice, FinishReason::kCancelled);
}

}  // namespace winnow
