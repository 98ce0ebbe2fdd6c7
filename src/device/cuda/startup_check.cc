#include "device/cuda/startup_check.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "base/random.h"
#include "checkpoint/scheme.h"

namespace winnow::cuda {
namespace {

constexpr Encoding kFp8Blocks = kOfficialFp8.encoding;

// Layers of experts. Weights and activations have scales that vary widely, so that a misplaced one shows.
class Probe {
 public:
  static constexpr int kExperts = 4;
  static constexpr int kChosen = 2;

  Probe(Device& device, const Encoding& encoding, int rows, int width)
      : device_(device), encoding_(encoding), rows_(rows), width_(width) {}

  Workload workload() const {
    return {.rows = rows_,
            .hidden = kHidden,
            .expert_width = width_,
            .experts = kExperts,
            .experts_per_token = kChosen,
            .fp8_activations = true,
            .fp4_activations = true};
  }

  // Returns what the layers add to the residual stream.
  std::vector<float> Run(int layers) {
    matrices_ = 0;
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
    const int cols = matrix.shape.cols;
    const int bits = BitsPerWeight(encoding_.format);
    const auto codes = Make(values * bits / 8, [&](size_t i) {
      return static_cast<std::byte>(bits == 4 ? RandomBits(key, i) : ToFp8(3 * RandomNormal(key, i)).bits);
    });
    const auto floats = Make(values / kFp4Group, [&](size_t i) { return Varied(key + 1, i); });
    const auto bytes = Make(floats.size(), [&](size_t i) { return ToFp8(floats[i]); });
    const void* scales = bits == 4 ? static_cast<const void*>(bytes.data()) : floats.data();
    device_.WriteMatrix(matrix, index,
                        {.encoding = encoding_,
                         .rows = static_cast<int>(values) / cols,
                         .cols = cols,
                         .codes = codes.data(),
                         .code_stride = static_cast<size_t>(cols) * bits / 8,
                         .scales = static_cast<const std::byte*>(scales),
                         .group_stride = cols / encoding_.group_cols,
                         .factor = 0.01F},
                        placement);
  }

  MlpWeights Mlps(int count) {
    const MlpWeights mlps = {Place({encoding_, 2 * width_, kHidden, count, /*gated=*/true}),
                             Place({encoding_, kHidden, width_, count})};
    for (int i = 0; i < count; ++i) {
      Fill(mlps.gate_up, i, Placement::kGate);
      Fill(mlps.gate_up, i, Placement::kUp);
      Fill(mlps.down, i, Placement::kWhole);
    }
    return mlps;
  }

  Device& device_;
  Encoding encoding_;
  int rows_;
  int width_;
  int matrices_ = 0;
  std::vector<Buffer> buffers_;
};

// Runs `check`, which throws Error if it fails.
template <typename Check>
bool Passes(std::string_view path, const Check& check) {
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
  const auto run = [](Device& device, const Encoding& encoding, int rows, int width) {
    Probe probe(device, encoding, rows, width);
    device.ReserveWorkspace(probe.workload());
    return probe.Run(4);
  };
  const bool passes = Passes("The kernels for this GPU", [&] {
    // The wider experts' GEMMs are chained.
    for (const auto& [rows, width] : {std::pair{1, 128}, {6, 128}, {6, 256}, {130, 128}}) {
      if (run(*tuned, kNvfp4, rows, width) != run(*portable, kNvfp4, rows, width))
        throw Error("results differ for {} rows", rows);
    }
  });
  return std::move(passes ? tuned : portable);
}

bool PassesLibraryCheck(Device& device, WeightFormat format, int expert_rows, const Reserve& reserve) {
  const bool fp8 = format == WeightFormat::kFp8;
  const bool fp4 = format == WeightFormat::kFp4;
  const char* const name = fp4 ? "NVFP4" : fp8 ? "FP8" : "BF16";
  return Passes(fmt::format("The library's {} GEMMs", name), [&] {
    // Rounding twice gives about 0.15 in FP4, 0.045 in FP8 and 0.005 in BF16. A misplaced scale gives over 0.5.
    const double most_error = fp4 ? 0.25 : fp8 ? 0.08 : 0.02;
    const int rows = std::max(expert_rows * Probe::kExperts / Probe::kChosen, kLibraryGroupRows);
    Probe probe(device, fp8 ? kFp8Blocks : kNvfp4, rows, 128);
    reserve(probe.workload(), {});
    const std::vector<float> exact = probe.Run(1);
    reserve(probe.workload(), {.bf16 = !fp8 && !fp4, .fp8 = fp8, .fp4 = fp4});
    const std::vector<float> rounded = probe.Run(1);
    double errors = 0;
    double squares = 0;
    for (size_t i = 0; i < exact.size(); ++i) {
      errors += std::pow(rounded[i] - exact[i], 2);
      squares += std::pow(exact[i], 2);
    }
    const double error = std::sqrt(errors / squares);
    if (!(error <= most_error)) throw Error("their relative error is {:.2f}", error);
    LogInfo("Large GEMMs use {} tensor cores, with a relative error of {:.3f} in a test layer", name, error);
  });
}

}  // namespace winnow::cuda
