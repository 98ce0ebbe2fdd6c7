#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/channel.h"
#include "comm/communicator.h"
#include "engine/executor/executor.h"
#include "engine/executor/page_swapper.h"
#include "engine/executor/worker.h"

namespace winnow {

// The tensor-parallel ranks of one stage, used as one Worker. The first runs on the caller's thread and gives the
// results. Each of the others has a thread, on which it repeats every call.
class TpGroup {
 public:
  // Loads all its ranks at once.
  TpGroup(const Deployment& deployment, int stage);
  ~TpGroup();

  Device& device() const { return *members_.front().device; }
  // On that device. A stage that is not the first must have its input there before each Launch.
  const StageInput& input() const { return members_.front().input; }
  const IntermediateTensors& output() const { return members_.front().worker->output(); }

  // See Worker. Those that wait throw Error if any of the ranks has failed.
  void Apply(const SlotChanges& changes);
  void Launch(const Step& step);
  void Resume(const Step& step, const Masks& masks);
  std::vector<Outcome> Finish(const Step& step);
  void Wait();
  std::vector<Timing> Timings(const Step& step) const { return members_.front().worker->Timings(step); }
  std::vector<int32_t> Draft(const Step& step, int pass);
  void ReplaceDrafts(const Step& step, int pass, const std::vector<int32_t>& drafts);

 private:
  struct Member;
  using Order = std::function<void(Member&)>;

  struct Member {
    Device* device = nullptr;
    Communicator* peers = nullptr;  // Null for one rank.
    StageInput input;
    Arena input_memory;
    std::unique_ptr<Worker> worker;
    Buffer host_cache{nullptr, nullptr};  // Null if an earlier rank has the same cache.
    Buffer host_snapshots{nullptr, nullptr};
    std::optional<PageSwapper> swapper;
    std::optional<PageSwapper> state_swapper;
    Channel<Order> orders;

    void Swap(const SlotChanges& changes);
  };

  void Load(const Deployment& deployment, int rank, Member& member);
  void Follow(int rank, Member& member);
  void Abort();
  void Dismiss();
  // Calls work(member, arguments...) for each member, and returns the first one's result.
  template <typename Work, typename... Arguments>
  auto Everyone(const Work& work, const Arguments&... arguments);
  void ShareInput(const Member& member, int rows) const;
  void ThrowFailure();

  std::deque<Member> members_;
  int hidden_words_ = 0;  // In a row of the input.
  int selection_words_ = 0;

  std::mutex mutex_;
  std::optional<std::string> failure_;  // The first of a follower.
  std::vector<std::jthread> threads_;
};

}  // namespace winnow
