#pragma once

#include <span>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "device/device.h"
#include "model/arena.h"
#include "model/loading.h"

namespace winnow {

// Gives each weight its place in an arena, and notes how to write it there. A dummy matrix's outputs get `dummy_gain`
// times the deviation of its inputs.
class WeightPlacer {
 public:
  WeightPlacer(const Checkpoint& checkpoint, const DeviceSpec& device, Arena& arena, std::vector<WeightWriter>& writers,
               int offloaded_layers = 0)
      : checkpoint_(checkpoint),
        device_(device),
        arena_(arena),
        writers_(writers),
        offloaded_layers_(offloaded_layers) {}

  const double* Constants(std::vector<double> values);
  // Always FP32: a router bias is a small spread on a large offset, which BF16 would erase.
  const float* Vector(const Module& module);
  // Row by row, and always in BF16, as the residual stream is.
  const Bf16* Table(const Module& module, float dummy_deviation = 1);

  Matrix Linear(const Module& module, float dummy_gain = 1);
  // A matrix for each head: `rows` of the head's rows of the module, from `first_row` on.
  Matrix HeadParts(const Module& module, int heads, int first_row, int rows, bool transposed);
  // Throws Error if their gate and up matrices differ in format, or their down matrices do.
  MlpWeights Mlps(std::span<const MlpModules> mlps, float dummy_gain);
  // The same for a layer's routed experts. The first `offloaded_layers` calls leave them in host memory.
  MlpWeights RoutedExperts(std::span<const MlpModules> experts, float dummy_gain);

  // Those placed so far: the matrices on the device, and each layer's routed experts wherever they are.
  const std::vector<MatrixShape>& matrices() const { return matrices_; }
  const std::vector<ExpertShapes>& experts() const { return experts_; }

 private:
  struct Part {
    const Module* module;
    int index;
    Placement placement;
  };

  MlpWeights StackMlps(std::span<const MlpModules> mlps, float dummy_gain, bool offloaded);
  // Holds whole modules as one Matrix, in their format.
  Matrix Stack(const std::vector<Part>& parts, MatrixShape shape, float dummy_gain, bool offloaded = false);
  Matrix Place(const MatrixShape& shape);
  Matrix Randomized(const Matrix& matrix, const Module& module, float gain, int part = 0);

  const Checkpoint& checkpoint_;
  const DeviceSpec& device_;
  Arena& arena_;
  std::vector<WeightWriter>& writers_;
  int offloaded_layers_;
  int offloaded_matrices_ = 0;
  std::vector<MatrixShape> matrices_;
  std::vector<ExpertShapes> experts_;
};

}  // namespace winnow
