#pragma once

#include <cstdint>
#include <string>

#include "comm/cluster.h"

// What a Cluster puts before each message, and the first that a host sends. These must stay as they are, so that any
// two versions can tell each other apart.
namespace winnow {

struct MessageHeader {
  enum class Kind : uint8_t { kHello, kEnd, kBeat, kStopRequest, kMail };

  Kind kind = Kind::kMail;
  Topic topic = Topic::kSetup;
  uint16_t from = 0;
  uint16_t to = 0;
};

struct Hello {
  std::string version;
  int hosts = 0;
};

}  // namespace winnow
