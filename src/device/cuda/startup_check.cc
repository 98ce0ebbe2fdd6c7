#include "device/cuda/startup_check.h"

#include <cmath>
#include <cstdint>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "base/random.h"
#include "checkpoint/scheme.h"

namespace winnow::cuda {
namespace {

// Layers of experts in NVFP4. Weights and activations have scales that vary widely, so that a misplaced one shows.
class Probe {
 public:
  Probe(Device& device, int rows, int width = 128) : device_(device), rows_(rows), width_(width) {}

  // Returns what the layers add to the residual stream.
  std::vector<float> Run(int layers, bool fp4_activations) {
    device_.ReserveWorkspace({.rows = rows_,
                              .hidden = kHidden,
                              .expert_width = width_,
                              .experts = kExperts,
                              .experts_per_token = kChosen,
                              .fp4_activations = fp4_activations});
    const size_t values = static_cast<size_t>(rows_) * kHidden;
    const std::vector<Bf16> input = Make(values, [](size_t i) { return ToBf16(RandomNormal(1, i)); });
    const Hidden hidden = {Take<Bf16>(values), {Take<Bf16>(values), Take<float>(values / kNormTile), kHidden, 1e-6F}};
    const float* norm = Copy(Make(kHidden, [](size_t i) { return Varied(2, i / 16) / 2; }));
    const Matrix gate = Place({.rows = kExperts, .cols = kHidden});
    device_.benchmark_support().Randomize(gate, 0.05F, 3);
    const Rows rows = {rows_, Copy(std::vector<int32_t>(rows_))};
    const MoeBuffers moe = {kChosen, Take<int32_t>(static_cast<size_t>(rows_) * kChosen)};
    const MlpWeights shared = Mlps(1);
    const Op layer[] = {RouteOp{rows, hidden.normed, {gate, Copy(std::vector<float>(kExperts)), kChosen}, moe},
                        ExpertsOp{rows, hidden.normed, Mlps(kExperts), shared, moe},
                        CombineOp{.rows = rows, .moe = moe, .has_shared = true, .out = hidden, .next_norm = norm}};

    device_.Run(GatherOp{rows_, Copy(input), nullptr, hidden, norm});
    for (int i = 0; i < layers; ++i) device_.Run(layer);
    std::vector<Bf16> output(values);
    device_.Download(output.data(), hidden.residual, values * sizeof(Bf16));
    device_.Synchronize();
    return Make(values, [&](size_t i) { return ToFloat(output[i]) - ToFloat(input[i]); });
  }

 private:
  static constexpr int kHidden = 256;
  static constexpr int kExperts = 4;
  static constexpr int kChosen = 2;

  static float Varied(uint64_t key, size_t index) {
    return std::ldexp(1.0F, static_cast<int>(RandomBits(key, index) % 4) - 1);
  }

  template <typename Value>
  static std::vector<std::invoke_result_t<Value, size_t>> Make(size_t count, const Value& value) {
    std::vector<std::invoke_result_t<Value, size_t>> values(count);
    for (size_t i = 0; i < count; ++i) values[i] = value(i);
    return values;
  }

  template <typename T>
  T* Take(size_t count) {
    return reinterpret_cast<T*>(buffers_.emplace_back(device_.Allocate(count * sizeof(T))).get());
  }

  template <typename T>
  T* Copy(const std::vector<T>& values) {
    T* const copy = Take<T>(values.size());
    device_.Upload(copy, values.data(), values.size() * sizeof(T));
    return copy;
  }

  Matrix Place(MatrixShape shape) {
    shape.quantized_inputs = true;  // So the workload decides.
    return {shape, Take<std::byte>(device_.MatrixBytes(shape))};
  }

  void Fill(const Matrix& matrix, int index, Placement placement) {
    const size_t values = size_t{kHidden} * width_;
    const uint64_t key = DeriveKey(4, ++matrices_);
    const auto codes = Make(values / 2, [&](size_t i) { return static_cast<std::byte>(RandomBits(key, i)); });
    const auto scales = Make(values / 16, [&](size_t i) { return std::byte{ToFp8(Varied(key + 1, i)).bits}; });
    const int cols = matrix.shape.cols;
    device_.WriteMatrix(matrix, index,
                        {.encoding = kNvfp4,
                         .rows = static_cast<int>(values) / cols,
                         .cols = cols,
                         .codes = codes.data(),
                         .code_stride = static_cast<size_t>(cols) / 2,
                         .scales = scales.data(),
                         .group_stride = cols / 16,
                         .factor = 0.01F},
                        placement);
  }

  MlpWeights Mlps(int count) {
    const MlpWeights mlps = {Place({kNvfp4, 2 * width_, kHidden, count, /*gated=*/true}),
                             Place({kNvfp4, kHidden, width_, count})};
    for (int i = 0; i < count; ++i) {
      Fill(mlps.gate_up, i, Placement::kGate);
      Fill(mlps.gate_up, i, Placement::kUp);
      Fill(mlps.down, i, Placement::kWhole);
    }
    return mlps;
  }

  Device& device_;
  int rows_;
  int width_;
  int matrices_ = 0;
  std::vector<Buffer> buffers_;
};

// Runs `check`, which throws Error if it fails.
template <typename Check>
bool Passes(const char* path, const Check& check) {
  try {
    check();
    return true;
  } catch (const Error& error) {
    LogWarning("{} failed the start-up check, so slower portable kernels are used: {}", path, error.what());
    return false;
  }
}

}  // namespace

std::unique_ptr<Device> TunedOrPortable(std::unique_ptr<Device> tuned, std::unique_ptr<Device> portable) {
  const bool passes = Passes("The kernels for this GPU", [&] {
    // The wider experts' GEMMs are chained.
    for (const auto& [rows, width] : {std::pair{1, 128}, {6, 128}, {6, 256}, {130, 128}}) {
      if (Probe(*tuned, rows, width).Run(4, false) != Probe(*portable, rows, width).Run(4, false))
        throw Error("results differ for {} rows", rows);
    }
  });
  return std::move(passes ? tuned : portable);
}

bool PassesFp4Check(Device& device) {
  return Passes("FP4 GEMMs", [&] {
    // Rounding to FP4 twice gives about 0.15, and a misplaced scale over 0.5.
    constexpr double kMostError = 0.25;
    const std::vector<float> exact = Probe(device, 512).Run(1, false);
    const std::vector<float> rounded = Probe(device, 512).Run(1, true);
    double errors = 0;
    double squares = 0;
    for (size_t i = 0; i < exact.size(); ++i) {
      errors += std::pow(rounded[i] - exact[i], 2);
      squares += std::pow(exact[i], 2);
    }
    const double error = std::sqrt(errors / squares);
    if (!(error <= kMostError)) throw Error("their relative error is {:.2f}", error);
    LogInfo("Large NVFP4 GEMMs round activations to FP4, with a relative error of {:.2f} in a test layer", error);
  });
}

}  // namespace winnow::cuda
