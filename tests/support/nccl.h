#pragma once

#include <cstdlib>
#include <cstring>

#include "comm/gpu_links.h"

namespace winnow::test {

// While it lives, ranks that share a GPU use NCCL. Making one throws if the library is missing.
class NcclOnOneGpu {
 public:
  static constexpr const char* kNeed = "ranks that share a GPU need NCCL 2.30";

  NcclOnOneGpu() : is_possible_(strverscmp(NcclVersion().c_str(), "2.30") >= 0) {
    if (is_possible_) setenv(kVariable, "1", /*replace=*/1);
  }
  NcclOnOneGpu(const NcclOnOneGpu&) = delete;
  NcclOnOneGpu& operator=(const NcclOnOneGpu&) = delete;
  ~NcclOnOneGpu() { unsetenv(kVariable); }

  bool is_possible() const { return is_possible_; }

 private:
  static constexpr const char* kVariable = "NCCL_MULTI_RANK_GPU_ENABLE";

  bool is_possible_;
};

}  // namespace winnow::test
