#include "engine/spec/drafter.h"

namespace winnow {
namespace {

// Runs the checkpoint's multi-token prediction (MTP) layer once for each draft.
class MtpDrafter final : public Drafter {
 public:
  explicit MtpDrafter(Model& model) : model_(model) {}

  void Observe(const Pass& accepted) override { model_.CacheDraftRows(accepted); }

  // With the noise that the target will use at that position, so that equal distributions give equal tokens.
  void Propose(int pass, const Pass& draft_rows, const int32_t* draft_row_index, const Sequences& sequences,
               int32_t* drafts) override {
    model_.Sample(SampleOp{.count = draft_rows.rows.count,
                           .logits = model_.Draft(pass, draft_rows, draft_row_index),
                           .rows = draft_rows.rows,
                           .ahead = 2,
                           .sequences = sequences,
                           .tokens = drafts});
  }

 private:
  Model& model_;
};

}  // namespace

std::unique_ptr<Drafter> MakeDrafter(DraftMethod method, Model& model) {
  switch (method) {
    case DraftMethod::kMtp:
      return std::make_unique<MtpDrafter>(model);
    case DraftMethod::kNgram:
      return nullptr;
  }
  return nullptr;
}

}  // namespace winnow
