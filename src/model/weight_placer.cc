#include "model/weight_placer.h"

#include <algorithm>
#include <cmath>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "base/random.h"

namespace winnow {
namespace {

// Dummy vectors barely vary. A router bias with more spread would favour some experts for every token.
constexpr float kDummyVectorDeviation = 0.002F;

// From the name alone, so that a dummy weight is the same in whichever stage holds it.
uint64_t DummyKey(std::string_view name, int part = 0) {
  uint64_t key = part;
  for (const char letter : name) key = DeriveKey(key, static_cast<uint8_t>(letter));
  return key;
}

std::vector<float> DummyVector(const Module& module) {
  const float mean = module.kind == ModuleKind::kNorm ? 1 : 0;
  const uint64_t key = DummyKey(module.name);
  std::vector<float> values(static_cast<size_t>(module.HeldRows().count) * module.cols);
  for (size_t i = 0; i < values.size(); ++i) values[i] = mean + kDummyVectorDeviation * RandomNormal(key, i);
  return values;
}

void UploadAsBf16(Device& device, Bf16* to, const HostMatrix& from) {
  if (from.encoding.format == WeightFormat::kBf16) return device.Upload(to, from.codes, from.rows * from.RowBytes());
  std::vector<Bf16> line(from.cols);
  for (int row = 0; row < from.rows; ++row, to += from.cols) {
    for (int col = 0; col < from.cols; ++col) line[col] = ToBf16(from.Value(row, col));
    device.Upload(to, line.data(), line.size() * sizeof(Bf16));
  }
}

}  // namespace

const double* WeightPlacer::Constants(std::vector<double> values) {
  auto* const out = arena_.Take<double>(values.size());
  writers_.push_back({.write = [out, values = std::move(values)](Device& device, const HostMatrix&) {
    device.Upload(out, values.data(), values.size() * sizeof(double));
  }});
  return out;
}

const float* WeightPlacer::Vector(const Module& module) {
  auto* const out = arena_.Take<float>(static_cast<size_t>(module.HeldRows().count) * module.cols);
  writers_.push_back({.write = [=, &checkpoint = checkpoint_](Device& device, const HostMatrix&) {
    const std::vector<float> values = checkpoint.IsDummy() ? DummyVector(module) : checkpoint.ReadVector(module);
    device.Upload(out, values.data(), values.size() * sizeof(float));
  }});
  return out;
}

const Bf16* WeightPlacer::Table(const Module& module, float dummy_deviation) {
  const size_t count = static_cast<size_t>(module.rows) * module.cols;
  auto* const out = arena_.Take<Bf16>(count);
  WeightWriter& writer = writers_.emplace_back(WeightWriter{.bytes = count * sizeof(Bf16)});
  if (checkpoint_.IsDummy()) {
    writer.write = [=](Device& device, const HostMatrix&) {
      device.benchmark_support().Randomize(out, count, dummy_deviation, DummyKey(module.name));
    };
  } else {
    writer.source = module;
    writer.write = [=](Device& device, const HostMatrix& source) { UploadAsBf16(device, out, source); };
  }
  return out;
}

Matrix WeightPlacer::Linear(const Module& module, float dummy_gain) {
  return Stack({{&module, 0, Placement::kWhole}}, {.rows = module.HeldRows().count, .cols = module.HeldCols().count},
               dummy_gain);
}

Matrix WeightPlacer::HeadParts(const Module& module, int heads, int first_row, int rows, bool transposed) {
  MatrixShape shape{checkpoint_.Format(module), rows, module.cols, heads, /*gated=*/false, transposed};
  if (transposed) std::swap(shape.rows, shape.cols);
  const Matrix matrix = Place(shape);
  if (checkpoint_.IsDummy()) return Randomized(matrix, module, 1, first_row);
  const auto write = [=](Device& device, const HostMatrix& source) {
    for (int head = 0; head < heads; ++head) {
      device.WriteMatrix(matrix, head, source.SliceRows(source.rows / heads * head + first_row, rows),
                         Placement::kWhole);
    }
  };
  writers_.push_back({module, write, device_.MatrixBytes(shape)});
  return matrix;
}

MlpWeights WeightPlacer::Mlps(std::span<const MlpModules> mlps, float dummy_gain) {
  return StackMlps(mlps, dummy_gain, /*offloaded=*/false);
}

MlpWeights WeightPlacer::RoutedExperts(std::span<const MlpModules> experts, float dummy_gain) {
  const MlpWeights weights = StackMlps(experts, dummy_gain, std::ssize(experts_) < offloaded_layers_);
  experts_.push_back({weights.gate_up.shape, weights.down.shape});
  return weights;
}

MlpWeights WeightPlacer::StackMlps(std::span<const MlpModules> mlps, float dummy_gain, bool offloaded) {
  const int count = static_cast<int>(mlps.size());
  std::vector<Part> gate_up;
  std::vector<Part> down;
  for (int i = 0; i < count; ++i) {
    gate_up.push_back({&mlps[i].gate, i, Placement::kGate});
    gate_up.push_back({&mlps[i].up, i, Placement::kUp});
    down.push_back({&mlps[i].down, i, Placement::kWhole});
  }
  const int width = mlps[0].gate.HeldRows().count;
  const int hidden = mlps[0].gate.cols;
  return {.gate_up = Stack(gate_up, {.rows = 2 * width, .cols = hidden, .count = count, .gated = true}, 1, offloaded),
          .down = Stack(down, {.rows = hidden, .cols = width, .count = count}, dummy_gain, offloaded),
          .limit = checkpoint_.config().swiglu_limit};
}

Matrix WeightPlacer::Stack(const std::vector<Part>& parts, MatrixShape shape, float dummy_gain, bool offloaded) {
  const Module& first = *parts[0].module;
  shape.encoding = checkpoint_.Format(first);
  shape.quantized_inputs =
      std::ranges::all_of(parts, [&](const Part& part) { return checkpoint_.AllowsQuantizedInputs(*part.module); });
  for (const Part& part : parts) {
    if (checkpoint_.Format(*part.module) != shape.encoding) {
      throw Error("{}: {} and {} are multiplied as one, so they must have the same format",
                  checkpoint_.folder().string(), first.name, part.module->name);
    }
  }
  const Matrix matrix = offloaded ? Matrix{.shape = shape, .offloaded = offloaded_matrices_++} : Place(shape);
  if (checkpoint_.IsDummy()) return Randomized(matrix, first, dummy_gain);
  const size_t part_bytes = device_.MatrixBytes(shape) / parts.size();
  for (const Part& part : parts) {
    const auto write = [matrix, index = part.index, placement = part.placement](Device& device,
                                                                                const HostMatrix& source) {
      device.WriteMatrix(matrix, index, source, placement);
    };
    writers_.push_back({*part.module, write, part_bytes});
  }
  return matrix;
}

Matrix WeightPlacer::Place(const MatrixShape& shape) {
  matrices_.push_back(shape);
  return {shape, arena_.Take<std::byte>(device_.MatrixBytes(shape))};
}

Matrix WeightPlacer::Randomized(const Matrix& matrix, const Module& module, float gain, int part) {
  const float deviation = gain / std::sqrt(static_cast<float>(module.cols));
  const uint64_t key = DummyKey(module.name, part + module.HeldRows().first + module.HeldCols().first);
  writers_.push_back({.write = [=](Device& device,
                                   const HostMatrix&) { device.benchmark_support().Randomize(matrix, deviation, key); },
                      .bytes = device_.MatrixBytes(matrix.shape)});
  return matrix;
}

}  // namespace winnow
