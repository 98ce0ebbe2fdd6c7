#include "device/offload/layout.h"

#include <algorithm>

#include "base/packer.h"
#include "device/cuda/matrix_layout.h"

namespace winnow {
namespace offload {
namespace {

constexpr size_t kBatchBytes = size_t{256} << 20;
constexpr size_t kAlignment = 256;

Operands TakeOperands(const OffloadSetup& setup, Packer& packer) {
  const size_t rows = std::min(setup.rows, kMaxExactRows);
  const size_t choices = rows * setup.experts_per_token;
  size_t cols = 0;
  size_t outputs = 0;
  for (const auto& [gate_up, down] : setup.layers) {
    cols = std::max({cols, rows * gate_up.cols, choices * down.cols});
    outputs = std::max({outputs, choices * gate_up.rows, choices * down.rows});
  }
  return {packer.Take<std::byte>(cols * sizeof(float)), packer.Take<float>(outputs)};
}

}  // namespace

int BatchExperts(const ExpertShapes& layer) {
  const size_t fitting = kBatchBytes * layer.down.count / HostBytes(layer);
  return static_cast<int>(std::clamp<size_t>(fitting, 1, CeilDiv(layer.down.count, kRingBatches)));
}

MatrixShape Repacked(MatrixShape shape, int experts) {
  shape.count = experts;
  shape.encoding.scale_type = Sliced(shape).first.table.scale_type;
  return shape;
}

std::vector<MatrixShape> MatricesOf(const OffloadSetup& setup) {
  std::vector<MatrixShape> matrices;
  for (const auto& [gate_up, down] : setup.layers) matrices.insert(matrices.end(), {gate_up, down});
  return matrices;
}

GpuLayout::GpuLayout(const OffloadSetup& setup, std::byte* memory) {
  size_t ring_batch_bytes = 0;
  size_t expert_bytes = 0;
  for (const ExpertShapes& layer : setup.layers) {
    const int batch = BatchExperts(layer);
    size_t repacked = 0;
    for (const MatrixShape& shape : {layer.gate_up, layer.down}) {
      const SlicedMatrix matrix = Sliced(shape);
      staging_bytes = std::max(staging_bytes, std::min(matrix.panel_bytes * kMaxGemmBlocks, matrix.Bytes()));
      repacked += cuda::PackedBytes(Repacked(shape, batch));
    }
    expert_bytes += HostBytes(layer);
    if (setup.rows <= kMaxExactRows) continue;
    staging_bytes = std::max(staging_bytes, repacked);
    ring_batch_bytes = std::max(ring_batch_bytes, HostBytes(layer) / layer.down.count * batch);
  }
  Packer packer(memory, kAlignment);
  counters = packer.Take<Counters>();
  work = packer.Take<WorkList>();
  operands = TakeOperands(setup, packer);
  staging = packer.Take<std::byte>(staging_bytes);
  for (std::byte*& batch : ring) batch = packer.Take<std::byte>(ring_batch_bytes);
  workspace_bytes = bytes = packer.used();

  const size_t cache_bytes = std::min(setup.cache_bytes, expert_bytes);
  for (const MatrixShape& shape : MatricesOf(setup)) {
    const SlicedMatrix matrix = Sliced(shape);
    const size_t slots = cache_bytes * matrix.experts * matrix.slices / expert_bytes;
    caches.push_back({memory != nullptr ? memory + bytes : nullptr, static_cast<int>(slots)});
    bytes += slots * matrix.SliceBytes();
  }
}

PinnedLayout::PinnedLayout(const OffloadSetup& setup, std::byte* memory) {
  Packer packer(memory, kAlignment);
  mailbox = packer.Take<Mailbox>();
  operands = TakeOperands(setup, packer);
  bytes = packer.used();
}

}  // namespace offload

size_t HostBytes(const ExpertShapes& layer) {
  return offload::Sliced(layer.gate_up).Bytes() + offload::Sliced(layer.down).Bytes();
}

OffloadBytes SizeOffload(const OffloadSetup& setup) {
  if (setup.layers.empty()) return {};
  OffloadBytes bytes{.host_workspace = offload::PinnedLayout(setup, nullptr).bytes,
                     .workspace = offload::GpuLayout(setup, nullptr).workspace_bytes};
  for (const ExpertShapes& layer : setup.layers) bytes.experts += HostBytes(layer);
  return bytes;
}

}  // namespace winnow
