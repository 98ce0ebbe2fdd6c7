#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <vector>

#include "device/device.h"
#include "support/devices.h"

// Device memory for tests. Whatever a test does not fill holds 0xFF bytes: NaN as any float, and -1 as an index.
namespace winnow::test {

// One device of each kind, shared by all tests. Each test reserves the workspace that it needs.
Device& SharedDevice(DeviceKind kind);

class DeviceTest : public OnEachDevice {
 protected:
  static Device& device() { return SharedDevice(GetParam()); }
};

template <typename T>
std::vector<T> Poisoned(size_t count) {
  std::vector<T> values(count);
  if (count > 0) std::memset(static_cast<void*>(values.data()), 0xFF, count * sizeof(T));
  return values;
}

bool IsPoison(const void* data, size_t bytes);

// An allocation between two poisoned guard regions. The test fails if they have changed when it is freed.
class GuardedMemory {
 public:
  GuardedMemory(Device& device, size_t bytes, const char* name);
  GuardedMemory(GuardedMemory&&) = default;
  ~GuardedMemory();

  Device& device() const { return device_; }
  std::byte* data() const { return buffer_.get() + kGuardBytes; }

 private:
  static constexpr size_t kGuardBytes = 16384;

  Device& device_;
  size_t bytes_;
  const char* name_;
  Buffer buffer_;
};

template <typename T>
class Array {
 public:
  Array(Device& device, size_t count, const char* name = "an array")
      : memory_(device, count * sizeof(T), name), count_(count) {
    device.Fill(data(), 0xFF, count * sizeof(T));
  }
  Array(Device& device, const std::vector<T>& values, const char* name = "an input")
      : memory_(device, values.size() * sizeof(T), name), count_(values.size()) {
    Write(values);
  }

  T* data() const { return reinterpret_cast<T*>(memory_.data()); }

  void Write(const std::vector<T>& values) const {
    memory_.device().Upload(data(), values.data(), values.size() * sizeof(T));
  }

  std::vector<T> Read() const {
    std::vector<T> values(count_);
    memory_.device().Download(values.data(), data(), count_ * sizeof(T));
    memory_.device().Synchronize();
    return values;
  }

 private:
  GuardedMemory memory_;
  size_t count_;
};

using Ints = std::vector<int32_t>;
using Floats = std::vector<float>;

struct RowArrays {
  RowArrays(Device& device, const Ints& slots, const Ints& positions, const Ints& tokens)
      : count(static_cast<int>(slots.size())),
        slot(device, slots, "slots"),
        position(device, positions, "positions"),
        token(device, tokens, "tokens") {}
  RowArrays(Device& device, const Ints& slots, const Ints& positions)
      : RowArrays(device, slots, positions, Ints(slots.size(), 0)) {}

  Rows view() const { return {count, slot.data(), position.data(), token.data()}; }

  int count;
  Array<int32_t> slot;
  Array<int32_t> position;
  Array<int32_t> token;
};

// Small sizes for every field, for a test to raise those that it needs.
inline constexpr Workload kSmallWorkload{.rows = 16,
                                         .logit_rows = 16,
                                         .vocabulary = 64,
                                         .hidden = 64,
                                         .heads = 1,
                                         .q_rank = 64,
                                         .nope_dim = 64,
                                         .index_heads = 1,
                                         .index_top_k = 64,
                                         .dense_width = 64,
                                         .expert_width = 64,
                                         .experts = 2,
                                         .experts_per_token = 1};

}  // namespace winnow::test
