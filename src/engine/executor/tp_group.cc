#include "engine/executor/tp_group.h"

#include <utility>

#include "base/affinity.h"
#include "base/error.h"

namespace winnow {

TpGroup::TpGroup(const Deployment& deployment, int stage) {
  const EngineOptions& options = deployment.options;
  const int size = options.tensor_parallel_size;
  const int first = stage * size;
  for (int i = 0; i < size; ++i) {
    Member& member = members_.emplace_back();
    member.device = deployment.ranks.devices[first - options.FirstRank() + i].get();
    if (size > 1) member.peers = deployment.ranks.groups[stage - options.FirstStage()][i].get();
  }
  deployment.loading.Run(size, [&](int i) { Load(deployment, first + i, members_[i]); });
  for (int i = 0; i < size && deployment.plan.capacity.swaps; ++i) {
    const RankPlan& rank = deployment.plan.ranks[first + i];
    Member& member = members_[i];
    const Model& model = member.worker->model();
    if (rank.page > 0) {
      member.swapper.emplace(*member.device, model.CacheArrays(), members_[i % rank.cache_shards].host_cache.get(),
                             rank.shard, rank.cache_shards, member.peers);
    }
    if (rank.host_snapshots > 0) {
      member.state_swapper.emplace(*member.device, model.StateArrays(), member.host_snapshots.get(), rank.shard, size,
                                   member.peers);
    }
  }

  const Architecture& config = deployment.checkpoint.config();
  if (stage > 0) hidden_words_ = config.ResidualWidth() / 2;
  selection_words_ = config.ReusedSelectionWidth(deployment.plan.StageLayers(stage).begin);
  try {
    for (int i = 1; i < size; ++i) threads_.emplace_back([this, i, first] { Follow(first + i, members_[i]); });
  } catch (...) {
    Dismiss();
    throw;
  }
}

TpGroup::~TpGroup() { Dismiss(); }

void TpGroup::Load(const Deployment& deployment, int rank, Member& member) {
  const ScopedAffinity affinity(member.device->NearbyCores());
  const Capacity capacity = deployment.plan.ranks[rank].Complete(deployment.plan.capacity);
  if (capacity.layers->begin > 0) {
    member.input_memory = Arena::Build(*member.device, [&](Arena& arena) {
      member.input.Layout(arena, deployment.checkpoint.config(), capacity.rows);
    });
  }
  member.worker =
      std::make_unique<Worker>(*member.device, deployment.checkpoint, capacity,
                               IntermediateTensors{.hidden = member.input.hidden, .selection = member.input.selection},
                               deployment.loading.ProgressOf(rank), member.peers);
  if (const size_t bytes = deployment.plan.ranks[rank].host_cache)
    member.host_cache = member.device->AllocatePinned(bytes);
  if (const size_t bytes = deployment.plan.ranks[rank].host_snapshots)
    member.host_snapshots = member.device->AllocatePinned(bytes);
}

void TpGroup::Member::Swap(const SlotChanges& changes) {
  if (swapper) swapper->Apply(changes.swaps);
  if (state_swapper) state_swapper->Apply(changes.state_swaps);
}

void TpGroup::Follow(int rank, Member& member) {
  const ScopedAffinity affinity(member.device->NearbyCores());
  try {
    try {
      for (;;) member.orders.Pop()(member);
    } catch (const Closed&) {
      if (member.swapper) member.swapper->MakeDeviceWait();  // Its host pages may be another rank's to free.
      member.device->Synchronize();
    }
  } catch (const std::exception& error) {
    {
      const std::scoped_lock lock(mutex_);
      if (!failure_) failure_ = fmt::format("rank {}: {}", rank, error.what());
    }
    member.peers->Abort();
  }
}

void TpGroup::Abort() {
  if (members_.size() > 1) members_.front().peers->Abort();
}

void TpGroup::Dismiss() {
  Abort();
  for (Member& member : members_) member.orders.Close();
  threads_.clear();
}

template <typename Work, typename... Arguments>
auto TpGroup::Everyone(const Work& work, const Arguments&... arguments) {
  if (members_.size() > 1) {
    const auto copies = std::make_shared<const std::tuple<Arguments...>>(arguments...);
    for (auto member = members_.begin() + 1; member != members_.end(); ++member) {
      member->orders.Push([work, copies](Member& follower) {
        std::apply([&](const auto&... copied) { work(follower, copied...); }, *copies);
      });
    }
  }
  try {
    return work(members_.front(), arguments...);
  } catch (...) {
    Abort();  // Or the others would wait for this rank, in NCCL for ever.
    throw;
  }
}

void TpGroup::Apply(const SlotChanges& changes) {
  Everyone(
      [](Member& member, const SlotChanges& made) {
        member.Swap(made);
        member.worker->Apply(made);
      },
      changes);
}

void TpGroup::Launch(const Step& step) {
  Everyone(
      [this](Member& member, const Step& launched) {
        if (member.peers != nullptr) ShareInput(member, StepSize::Of(launched).rows);
        member.Swap(launched.changes);
        member.worker->Launch(launched);
      },
      step);
}

void TpGroup::Resume(const Step& step, const Masks& masks) {
  Everyone([](Member& member, const auto&... arguments) { member.worker->Resume(arguments...); }, step, masks);
}

std::vector<Outcome> TpGroup::Finish(const Step& step) {
  std::byte* const block = Everyone([](Member& member) { return member.worker->Wait(); });
  ThrowFailure();
  return members_.front().worker->Read(step, block);
}

void TpGroup::Wait() {
  Everyone([](Member& member) { member.worker->Wait(); });
  ThrowFailure();
}

std::vector<int32_t> TpGroup::Draft(const Step& step, int pass) {
  auto drafts =
      Everyone([](Member& member, const auto&... arguments) { return member.worker->Draft(arguments...); }, step, pass);
  ThrowFailure();
  return drafts;
}

void TpGroup::ReplaceDrafts(const Step& step, int pass, const std::vector<int32_t>& drafts) {
  Everyone([](Member& member, const auto&... arguments) { member.worker->ReplaceDrafts(arguments...); }, step, pass,
           drafts);
}

void TpGroup::ShareInput(const Member& member, int rows) const {
  if (hidden_words_ > 0) member.peers->Run(BroadcastOp{member.input.hidden, rows * hidden_words_});
  if (selection_words_ > 0) member.peers->Run(BroadcastOp{member.input.selection, rows * selection_words_});
}

void TpGroup::ThrowFailure() {
  if (members_.size() == 1) return;
  const std::scoped_lock lock(mutex_);  // A follower aborts only after it has said why.
  if (failure_) throw Error("{}", *failure_);
  members_.front().peers->ThrowIfBroken();
}

}  // namespace winnow
