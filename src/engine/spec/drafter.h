#pragma once

#include <cstdint>
#include <memory>

#include "engine/spec/draft_method.h"
#include "model/model.h"

namespace winnow {

// Guesses the tokens that follow each sequence's newest one, on the last stage's device. It only runs operations, so a
// graph can record it. A wrong guess costs time, and never changes the output.
class Drafter {
 public:
  virtual ~Drafter() = default;

  // Takes in the rows of the target's last forward pass. Each has its NEXT token here, and rejected ones are dead.
  virtual void Observe(const Pass& accepted) = 0;

  // Writes draft number `pass` of each sequence to `drafts`, [draft_rows.rows.count]. In pass 0, draft row i is row
  // draft_row_index[i] of Observe. In each later pass it is one position further on, with the last draft as its token.
  virtual void Propose(int pass, const Pass& draft_rows, const int32_t* draft_row_index, const Sequences& sequences,
                       int32_t* drafts) = 0;
};

// The model must outlive it, and hold what DraftNeeds asks for. Null if the method runs nothing on the device.
std::unique_ptr<Drafter> MakeDrafter(DraftMethod method, Model& model);

}  // namespace winnow
