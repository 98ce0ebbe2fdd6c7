#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "device/tensors.h"

// What can be known of a device without running anything on it, and so also of one that is only described.
namespace winnow {

struct GqaHeads {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;

  int ProjectionWidth() const { return (heads + 2 * kv_heads) * head_dim; }
};

// The largest operations that a device will be given. It sizes its private workspace from these.
struct Workload {
  int rows = 0;
  int logit_rows = 0;
  int vocabulary = 0;
  int hidden = 0;
  int heads = 0;          // Of latent attention.
  int row_shares = 1;     // An MlaOp may instead have so many times the heads, for one share of the rows.
  int context_ranks = 1;  // Or so many times the heads, for up to kMaxExactRows rows.
  int q_rank = 0;
  int nope_dim = 0;
  int index_heads = 0;
  int index_top_k = 0;
  int dense_width = 0;   // Of a dense layer's MLP.
  int expert_width = 0;  // Of a routed or shared expert, whichever is wider.
  int experts = 0;
  int experts_per_token = 0;
  GqaHeads gqa;
  int kda_heads = 0;
  int project_cols = 0;  // Of a ProjectOp.
  // See MatrixShape::quantized_inputs.
  bool fp8_activations = false;
  bool fp4_activations = false;
};

struct DeviceMemory {
  size_t total = 0;
  size_t free = 0;
  size_t driver = 0;  // What opening the device took: a GPU's context and the kernels' code. It is not in `free`.
};

class DeviceSpec {
 public:
  virtual ~DeviceSpec() = default;

  virtual std::string Name() const = 0;
  virtual bool IsGpu() const = 0;
  // Such as Ampere. Devices of one generation give the same bits for the same work.
  virtual std::string Generation() const = 0;
  virtual DeviceMemory Memory() const = 0;

  virtual size_t MatrixBytes(const MatrixShape& shape) const = 0;
  virtual size_t WorkspaceBytes(const Workload& workload) const = 0;
  // An estimate for graphs that hold so many kernels in all.
  virtual size_t GraphBytes(int64_t kernels) const = 0;

  // For people to read: the family of kernels in use, and the one of them that multiplies such a matrix.
  virtual std::string KernelTier() const = 0;
  virtual std::string MatrixKernel(const MatrixShape& shape) const = 0;
};

// An idle GPU with that much memory, in any build. Capability 80 is 8.0. Throws Error for one older than that.
// Without a name, it is called after the largest card of its capability.
std::unique_ptr<DeviceSpec> DescribeGpu(size_t bytes, int capability, std::string name = {});

// Of this machine, as far as this build can use them.
int CountGpus();

}  // namespace winnow
