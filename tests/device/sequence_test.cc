// The bookkeeping of a round: opening rows, accepting drafts and extending chains.

#include "device/harness.h"

namespace winnow::test {
namespace {

constexpr int kChain = 4;
constexpr int kVocabulary = 10;

struct SequenceArrays {
  SequenceArrays(Device& device, const std::vector<SequenceState>& initial, const Ints& links)
      : states(device, initial),
        chains(device, links),
        counts(device, std::vector<uint16_t>(initial.size() * kVocabulary)) {
    device.ReserveWorkspace(kSmallWorkload);
  }

  Sequences view() const { return {states.data(), chains.data(), kChain, counts.data(), kVocabulary}; }

  Ints Field(int32_t SequenceState::* field) const {
    Ints values;
    for (const SequenceState& state : states.Read()) values.push_back(state.*field);
    return values;
  }

  Array<SequenceState> states;
  Array<int32_t> chains;
  Array<uint16_t> counts;
};

// An AcceptOp with its arrays. The samples are in the order of the runs.
struct Acceptance {
  Acceptance(Device& device, const SequenceArrays& sequences, const RowArrays& rows,
             const std::vector<SampledRun>& runs, const Ints& samples)
      : next_token(device, Ints(rows.count, 99)),
        emitted(device, runs.size()),
        draft_rows(device, Ints(runs.size(), 99), Ints(runs.size(), 99), Ints(runs.size(), 99)),
        draft_row_index(device, Ints(runs.size(), 99)) {
    const Array runs_array(device, runs);
    const Array samples_array(device, samples);
    device.Run(AcceptOp{draft_rows.count, runs_array.data(), rows.view(), samples_array.data(), sequences.view(),
                        next_token.data(), emitted.data(), draft_rows.view(), draft_row_index.data()});
  }

  Array<int32_t> next_token;
  Array<int32_t> emitted;
  RowArrays draft_rows;
  Array<int32_t> draft_row_index;
};

using Bookkeeping = DeviceTest;
WINNOW_TEST_ON_EACH_DEVICE(Bookkeeping);

TEST_P(Bookkeeping, OpensLinksAndKillsRowsPastTheLimit) {
  const SequenceArrays sequences(device(), {{20, 100}, {7, 9}, {3, 50}}, {1, 2, 3, 4, 5, 6, 7, 8, -1, 0, 0, 0});
  const RowArrays rows(
      device(), {0, 0, 1, 1, 1, 2, 0, -1},
      {ChainIndex(0), ChainIndex(3), ChainIndex(0), ChainIndex(1), ChainIndex(2), ChainIndex(0), 5, -1},
      {0, 0, 0, 0, 0, 0, 9, -1});
  device().Run(PrepareInputsOp{rows.view(), sequences.view()});
  EXPECT_EQ(rows.slot.Read(), (Ints{0, 0, 1, 1, -1, -1, 0, -1}));
  EXPECT_EQ(rows.position.Read(), (Ints{20, 23, 7, 8, 9, 3, 5, -1}));
  EXPECT_EQ(rows.token.Read(), (Ints{1, 4, 5, 6, -1, -1, 9, -1}));
}

TEST_P(Bookkeeping, AcceptsDraftsUntilTheFirstMismatch) {
  const SequenceArrays sequences(device(), {{10, 100}, {20, 100}, {1, 100}}, Ints(size_t{3} * kChain, 0));
  // Slot 0 is right twice. Slot 1 is wrong at once, and then right in vain. Slot 2 ends its prompt.
  const RowArrays rows(device(), {0, 0, 0, 1, 1, 1, 2, 2}, {10, 11, 12, 20, 21, 22, 0, 1}, {1, 2, 3, 1, 2, 3, 8, 9});
  const Acceptance out(device(), sequences, rows, {{0, 0, 3}, {3, 3, 3}, {7, 6, 1}}, {2, 3, 4, 5, 3, 6, 7});
  EXPECT_EQ(out.emitted.Read(), (Ints{3, 1, 1}));
  EXPECT_EQ(rows.slot.Read(), (Ints{0, 0, 0, 1, -1, -1, 2, 2}));
  EXPECT_EQ(out.next_token.Read(), (Ints{2, 3, 4, 5, 99, 99, 99, 7}));
  EXPECT_EQ(sequences.Field(&SequenceState::position), (Ints{13, 21, 2}));
  EXPECT_EQ(sequences.chains.Read(), (Ints{4, 0, 0, 0, 5, 0, 0, 0, 7, 0, 0, 0}));
  EXPECT_EQ(out.draft_rows.slot.Read(), (Ints{0, 1, 2}));
  EXPECT_EQ(out.draft_rows.position.Read(), (Ints{12, 20, 1}));
  EXPECT_EQ(out.draft_rows.token.Read(), (Ints{4, 5, 7}));
  EXPECT_EQ(out.draft_row_index.Read(), (Ints{2, 3, 7}));
  EXPECT_EQ(sequences.counts.Read(), std::vector<uint16_t>(size_t{3} * kVocabulary));
}

TEST_P(Bookkeeping, StopsAtALimitAFailureOrADeadRun) {
  const SequenceArrays sequences(device(), {{10, 12}, {20, 100}, {30, 30}}, Ints(size_t{3} * kChain, 0));
  const RowArrays rows(device(), {0, 0, -1, 1, 1, 1, -1}, {10, 11, 12, 20, 21, 22, 30}, {1, 2, -1, 1, 2, 3, -1});
  const Acceptance out(device(), sequences, rows, {{0, 0, 3}, {3, 3, 3}, {6, 6, 1}}, {2, 3, -1, 2, -1, 4, -1});
  EXPECT_EQ(out.emitted.Read(), (Ints{2, 2, 0}));
  EXPECT_EQ(rows.slot.Read(), (Ints{0, 0, -1, 1, -1, -1, -1}));
  EXPECT_EQ(sequences.Field(&SequenceState::position), (Ints{12, 22, 30}));
  EXPECT_EQ(sequences.Field(&SequenceState::limit), (Ints{12, 0, 30}));
  EXPECT_EQ(out.draft_rows.slot.Read(), (Ints{-1, -1, -1}));
  EXPECT_EQ(out.draft_row_index.Read(), (Ints{-1, -1, -1}));
}

TEST_P(Bookkeeping, CountsOnlyTheTokensThatStand) {
  const SequenceArrays sequences(device(), {{.position = 5, .limit = 100, .sampling = {.presence_penalty = 1}}},
                                 Ints(kChain, 0));
  sequences.counts.Write({0, 0, kInPrompt, kInPrompt | kMaxCount, 0, 0, 0, 0, 0, 0});
  const RowArrays rows(device(), {0, 0, 0, 0}, {5, 6, 7, 8}, {1, 2, 2, 4});
  const Acceptance out(device(), sequences, rows, {{0, 0, 4}}, {2, 2, 3, 5});
  EXPECT_EQ(sequences.counts.Read(),
            (std::vector<uint16_t>{0, 0, kInPrompt | 2, kInPrompt | kMaxCount, 0, 0, 0, 0, 0, 0}));
}

TEST_P(Bookkeeping, ExtendsChainsWhileThereIsRoom) {
  const SequenceArrays sequences(device(), {{10, 100}, {20, 23}, {30, 100}}, Ints(size_t{3} * kChain, 9));
  const RowArrays draft_rows(device(), {1, -1, 0, 2}, {20, 0, 10, 30}, {1, -1, 1, 1});
  const Array drafts(device(), Ints{4, 5, 6, -1});
  device().Run(AppendDraftsOp{draft_rows.view(), drafts.data(), 2, sequences.view()});
  EXPECT_EQ(sequences.chains.Read(), (Ints{9, 9, 6, 9, 9, 9, 4, 9, 9, 9, 0, 9}));
  EXPECT_EQ(draft_rows.slot.Read(), (Ints{-1, -1, 0, 2}));
  EXPECT_EQ(draft_rows.position.Read(), (Ints{21, 0, 11, 31}));
  EXPECT_EQ(draft_rows.token.Read(), (Ints{4, -1, 6, 0}));
}

TEST_P(Bookkeeping, AGraphKeepsItsArgumentsAndReadsMemoryAtEachLaunch) {
  const SequenceArrays sequences(device(), {{10, 100}}, Ints(kChain, 9));
  const RowArrays draft_rows(device(), {0}, {9});
  const Array drafts(device(), Ints{1, 2});
  const auto graph = device().Record([&] {
    AppendDraftsOp op{draft_rows.view(), drafts.data(), 1, sequences.view()};
    device().Run(op);
    ++op.link;
    ++op.drafts;
    device().Run(op);
  });
  EXPECT_EQ(graph->KernelCount(), 2);
  EXPECT_EQ(sequences.chains.Read(), (Ints{9, 9, 9, 9}));

  graph->Launch();
  EXPECT_EQ(sequences.chains.Read(), (Ints{9, 1, 2, 9}));
  drafts.Write({3, 4});
  graph->Launch();
  EXPECT_EQ(sequences.chains.Read(), (Ints{9, 3, 4, 9}));
  EXPECT_EQ(draft_rows.position.Read(), Ints{13});
}

}  // namespace
}  // namespace winnow::test
