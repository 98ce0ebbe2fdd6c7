#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "checkpoint/host_matrix.h"
#include "checkpoint/layout.h"
#include "checkpoint/modules.h"

namespace winnow {

// A matrix in a mapped file, with whatever had to be converted to read it. It must not outlive its Checkpoint.
struct StoredMatrix {
  HostMatrix view;
  std::vector<std::unique_ptr<std::byte[]>> converted;
};

// A slice of columns may begin inside a group. It then gets smaller groups, which repeat the scales.
Encoding HeldEncoding(const Module& module, Encoding whole);

// Reads what is held of the module, and copies only what is not already laid out as a HostMatrix. Throws Error naming a
// tensor whose contents break its format.
StoredMatrix ReadStoredMatrix(const Module& module, const MatrixTensors& tensors);

}  // namespace winnow
