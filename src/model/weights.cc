#include "model/weights.h"

#include <cmath>
#include <span>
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
  std::vector<float> values(module.rows);
  for (size_t i = 0; i < values.size(); ++i) values[i] = mean + kDummyVectorDeviation * RandomNormal(key, i);
  return values;
}

// Gives each weight its place in the arena, and notes how to write it there.
class WeightPlacer {
 public:
  WeightPlacer(const Checkpoint& checkpoint, const Device& device, Arena& arena, std::vector<WeightWriter>& writers)
      : checkpoint_(checkpoint), config_(checkpoint.config()), device_(device), arena_(arena), writers_(writers) {}

  LayerWeights Layer(const LayerModules& modules) {
    LayerWeights layer{
        .input_norm = Vector(modules.input_norm),
        .attention = {.heads = config_.heads,
                      .q_a = Linear(modules.q_a),
                      .q_a_norm = Vector(modules.q_a_norm),
                      .q_b = Linear(modules.q_b),
                      .kv_a = Linear(modules.kv_a),
                      .kv_a_norm = Vector(modules.kv_a_norm),
                      .key_up = HeadParts(modules.kv_b, 0, config_.nope_dim, Placement::kTransposed)},
        .value_up = HeadParts(modules.kv_b, config_.nope_dim, config_.value_dim, Placement::kWhole),
        .o = Linear(modules.o, ResidualGain()),
        .post_attention_norm = Vector(modules.post_attention_norm),
    };
    if (const auto& indexer = modules.indexer) {
      layer.indexer = {.wq_b = Linear(indexer->wq_b),
                       .wk = Linear(indexer->wk),
                       .k_norm = Vector(indexer->k_norm),
                       .k_norm_bias = Vector(indexer->k_norm_bias),
                       .weights_proj = Linear(indexer->weights_proj)};
    }
    if (modules.shared) layer.shared = Mlps({&*modules.shared, 1});
    if (const auto& routed = modules.routed) {
      layer.router = {.gate = Linear(routed->router),
                      .bias = Vector(routed->bias),
                      .experts_per_token = config_.experts_per_token,
                      .normalize = config_.normalize_routing,
                      .scale = config_.routing_scale,
                      .groups = config_.expert_groups,
                      .groups_per_token = config_.groups_per_token};
      layer.experts = Mlps(routed->experts);
    }
    return layer;
  }

  const double* Frequencies() {
    const std::vector<double> values = RopeFrequencies(kRopeDim, config_.rope_theta, config_.yarn);
    auto* const out = arena_.Take<double>(values.size());
    writers_.emplace_back([=](Device& device) { device.Upload(out, values.data(), values.size() * sizeof(double)); });
    return out;
  }

  const Bf16* Embedding(const Module& module) {
    const size_t count = static_cast<size_t>(module.rows) * module.cols;
    auto* const out = arena_.Take<Bf16>(count);
    writers_.emplace_back([=, &checkpoint = checkpoint_](Device& device) {
      if (checkpoint.IsDummy()) {
        device.Randomize(out, count, 1, DummyKey(module.name));
      } else {
        device.Upload(out, checkpoint.ReadMatrix(module).view.codes, count * sizeof(Bf16));
      }
    });
    return out;
  }

  // Always FP32: a router bias is a small spread on a large offset, which BF16 would erase.
  const float* Vector(const Module& module) {
    auto* const out = arena_.Take<float>(module.rows);
    writers_.emplace_back([=, &checkpoint = checkpoint_](Device& device) {
      const std::vector<float> values = checkpoint.IsDummy() ? DummyVector(module) : checkpoint.ReadVector(module);
      device.Upload(out, values.data(), values.size() * sizeof(float));
    });
    return out;
  }

  Matrix Linear(const Module& module, float dummy_gain = 1) {
    return Stack({{module, 0, Placement::kWhole}}, {.rows = module.rows, .cols = module.cols}, dummy_gain);
  }

 private:
  struct Part {
    Module module;
    int index;
    Placement placement;
  };

  // Dummy layers together add less to the residual stream than the embedding put there. So rows stay as different as
  // their tokens, and route as independent rows would, where full-strength attention would draw them together.
  float ResidualGain() const { return 1 / std::sqrt(2 * static_cast<float>(config_.LayerCount())); }

  // kv_b_proj has, for each head, the rows that make keys and then those that make values. This takes one of the two.
  Matrix HeadParts(const Module& kv_b, int first_row, int rows, Placement placement) {
    MatrixShape shape{.format = checkpoint_.Format(kv_b), .rows = rows, .cols = kv_b.cols, .count = config_.heads};
    if (placement == Placement::kTransposed) std::swap(shape.rows, shape.cols);
    const Matrix matrix = Place(shape);
    if (checkpoint_.IsDummy()) return Randomized(matrix, kv_b, 1, first_row);
    writers_.emplace_back([=, &checkpoint = checkpoint_](Device& device) {
      const StoredMatrix stored = checkpoint.ReadMatrix(kv_b);
      const int head_rows = kv_b.rows / shape.count;
      for (int head = 0; head < shape.count; ++head) {
        device.WriteMatrix(matrix, head, stored.view.SliceRows(head * head_rows + first_row, rows), placement);
      }
    });
    return matrix;
  }

  MlpWeights Mlps(std::span<const MlpModules> mlps) {
    const int count = static_cast<int>(mlps.size());
    std::vector<Part> gate_up;
    std::vector<Part> down;
    for (int i = 0; i < count; ++i) {
      gate_up.push_back({mlps[i].gate, i, Placement::kGate});
      gate_up.push_back({mlps[i].up, i, Placement::kUp});
      down.push_back({mlps[i].down, i, Placement::kWhole});
    }
    const int width = mlps[0].gate.rows;
    return {.gate_up = Stack(gate_up, {.rows = 2 * width, .cols = config_.hidden, .count = count, .gated = true}, 1),
            .down = Stack(down, {.rows = config_.hidden, .cols = width, .count = count}, ResidualGain())};
  }

  // Holds whole modules as one Matrix, in their format.
  Matrix Stack(const std::vector<Part>& parts, MatrixShape shape, float dummy_gain) {
    const Module& first = parts[0].module;
    shape.format = checkpoint_.Format(first);
    for (const Part& part : parts) {
      if (checkpoint_.Format(part.module) != shape.format) {
        throw Error("{}: {} and {} are multiplied as one, so both must be quantised or neither",
                    checkpoint_.folder().string(), first.name, part.module.name);
      }
    }
    const Matrix matrix = Place(shape);
    if (checkpoint_.IsDummy()) return Randomized(matrix, first, dummy_gain);
    writers_.emplace_back([=, &checkpoint = checkpoint_](Device& device) {
      for (const Part& part : parts) {
        device.WriteMatrix(matrix, part.index, checkpoint.ReadMatrix(part.module).view, part.placement);
      }
    });
    return matrix;
  }

  Matrix Place(const MatrixShape& shape) { return {shape, arena_.Take<std::byte>(device_.MatrixBytes(shape))}; }

  // The module's outputs get `gain` times the deviation of its inputs.
  Matrix Randomized(const Matrix& matrix, const Module& module, float gain, int part = 0) {
    const float deviation = gain / std::sqrt(static_cast<float>(module.cols));
    const uint64_t key = DummyKey(module.name, part);
    writers_.emplace_back([=](Device& device) { device.Randomize(matrix, deviation, key); });
    return matrix;
  }

  const Checkpoint& checkpoint_;
  const Architecture& config_;
  const Device& device_;
  Arena& arena_;
  std::vector<WeightWriter>& writers_;
};

}  // namespace

WeightLayout LayOutWeights(const Checkpoint& checkpoint, const Stage& stage, const Device& device, Arena& arena) {
  WeightLayout layout;
  Weights& weights = layout.weights;
  WeightPlacer place(checkpoint, device, arena, layout.writers);
  const OuterModules outer = DescribeOuter(stage.config);

  weights.rope_frequencies = place.Frequencies();
  if (stage.first || stage.drafts) weights.embedding = place.Embedding(outer.embedding);
  for (int layer = stage.layers.begin; layer < stage.HeldEnd(); ++layer) {
    weights.layers.push_back(place.Layer(DescribeLayer(stage.config, layer)));
  }
  if (stage.last) {
    weights.final_norm = place.Vector(outer.final_norm);
    weights.head = place.Linear(outer.head);
  }
  if (stage.drafts) {
    const DraftModules draft = DescribeDraft(stage.config);
    weights.draft = {.embedding_norm = place.Vector(draft.embedding_norm),
                     .state_norm = place.Vector(draft.state_norm),
                     .join = place.Linear(draft.join),
                     .final_norm = place.Vector(draft.final_norm)};
  }
  return layout;
}

}  // namespace winnow
