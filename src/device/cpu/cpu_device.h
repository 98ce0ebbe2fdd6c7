#pragma once

#include <functional>
#include <memory>

#include "device/device.h"

namespace winnow {

// 0 threads is one for each core that the process may use.
std::unique_ptr<Device> OpenCpuDevice(int threads);

namespace cpu {

struct Context;
using Task = std::function<void(Context&)>;

// Runs or records the task, as that device does an operation.
void Enqueue(Device& device, Task task);

}  // namespace cpu
}  // namespace winnow
