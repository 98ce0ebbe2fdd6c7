#pragma once

#include <memory>
#include <vector>

#include "support/devices.h"

namespace winnow::test {

// A device for each rank of a group, all on the same GPU or with one thread each.
class RankDevices {
 public:
  RankDevices(DeviceKind kind, int ranks) : devices_(ranks) {
    DeviceOptions options = TestOptions(kind);
    options.threads = 1;
    for (Device*& device : devices_) device = owned_.emplace_back(OpenDevice(options)).get();
  }

  const std::vector<Device*>& all() const { return devices_; }

 private:
  std::vector<std::unique_ptr<Device>> owned_;
  std::vector<Device*> devices_;
};

}  // namespace winnow::test
