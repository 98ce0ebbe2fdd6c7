// An input is a config.json.

#include <string>

#include "fuzz/target.h"
#include "model/stage.h"
#include "support/files.h"

namespace winnow::test {

void Fuzz(std::string_view input) {
  static const TempFolder folder;
  folder.Write("config.json", std::string(input));
  try {
    const Checkpoint checkpoint(folder.path(), LoadFormat::kDummy);
    const Stage stage(checkpoint, {.drafts = checkpoint.config().declares_draft_layer});
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it was refused with a message.
  }
}

}  // namespace winnow::test
