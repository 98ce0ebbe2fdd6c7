// An input is read as each kind of message between hosts.

#include "comm/wire.h"

#include <map>
#include <string>
#include <vector>

#include "comm/header.h"
#include "engine/executor/pipeline_stage.h"
#include "engine/plan/memory_plan.h"
#include "fuzz/target.h"

namespace winnow::test {
namespace {

// A message has one spelling, so nothing in it can go unread.
template <typename Message>
void Check(std::string_view bytes) {
  try {
    WINNOW_CHECK(bytes.starts_with(Encode(WireReader(bytes).Take<Message>())));
    WINNOW_CHECK(Encode(Decode<Message>(bytes)) == bytes);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it is no such message.
  }
}

}  // namespace

void Fuzz(std::string_view input) {
  Check<MessageHeader>(input);
  Check<Hello>(input);
  Check<bool>(input);
  Check<std::map<std::string, std::string>>(input);
  Check<std::vector<DeviceMemory>>(input);
  Check<MemoryPlan>(input);
  Check<StepMessage>(input);
  Check<Masks>(input);
  Check<Report>(input);
}

}  // namespace winnow::test
