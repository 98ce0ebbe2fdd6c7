#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "server/generation/choice.h"
#include "server/generation/generation_request.h"
#include "server/generation/served_model.h"
#include "server/generation/update_queue.h"

namespace winnow {

struct Usage {
  int64_t prompt_tokens = 0;      // Each prompt counts once, whatever `n`.
  int64_t cached_tokens = 0;      // Those of them that were not computed again.
  int64_t completion_tokens = 0;  // Those in the events so far.
  int64_t reasoning_tokens = 0;   // Among those.
};

// One request under way: the path from a prompt to text that every protocol and command shares.
// The engine's thread only leaves updates in an update queue. The text is made by whoever calls Next, one thread at a
// time.
class Generation {
 public:
  // Throws if the request cannot be served. Another thread calls `wake` when Start or Next may have more, and never
  // after the destructor.
  Generation(ServedModel& model, GenerationRequest request, std::function<void()> wake);
  Generation(const Generation&) = delete;
  Generation& operator=(const Generation&) = delete;
  // Cancels the choices that have not finished.
  ~Generation();

  // Submits every choice, or throws and submits none. Returns false if the grammar is not compiled yet.
  bool Start();

  // The next event, if there is one yet. Throws Error if a choice has failed.
  std::optional<ChoiceEvent> Next();

  size_t choice_count() const { return choices_.size(); }
  bool finished() const { return finished_choices_ == choices_.size(); }
  const Usage& usage() const { return usage_; }

 private:
  struct Choice {
    ChoiceDecoder decoder;
    ChoiceHistory history;
    std::optional<RequestId> id;  // From its submission until it ends.
  };

  Request ChoiceRequest(int index) const;
  bool TakeGrammar();
  ChoiceEvent Advance(Choice& choice, Update update, Clock::time_point when);
  void End(Choice& choice, FinishReason reason);
  void Abandon();

  ServedModel& model_;
  GenerationRequest request_;
  Backlog::Share share_;
  std::shared_ptr<UpdateQueue> update_queue_;  // Shared with the engine's callbacks, which may outlive this.
  std::vector<Choice> choices_;
  size_t finished_choices_ = 0;
  FinishReason worst_finish_ = FinishReason::kStop;
  Usage usage_;
};

}  // namespace winnow
