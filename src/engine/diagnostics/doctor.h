#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "device/device.h"

// Checks a machine, without a model.
namespace winnow {

struct Finding {
  enum class Status : uint8_t { kOk, kWarning, kFailed };

  std::string name;
  Status status = Status::kOk;
  std::string detail;
  std::string advice;  // What to change, unless all is well.
};

using FindingSink = std::function<void(Finding)>;

struct NamedGpu {
  int id;
  Device* device;
};

// All the checks, on those GPUs or else on every one. Each is reported as soon as it is done.
void CheckMachine(std::vector<int> ids, const FindingSink& report);

// Its parts.
void CheckKernels(std::span<const NamedGpu> gpus, const FindingSink& report);
// Peer access, each link's rate, NCCL, and all-reduces of rows of `width` values.
void CheckLinks(std::span<const NamedGpu> gpus, int width, const FindingSink& report);

}  // namespace winnow
