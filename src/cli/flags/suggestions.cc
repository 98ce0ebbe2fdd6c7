#include "cli/flags/suggestions.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "cli/flags/values.h"

namespace winnow {
namespace {

struct Advice {
  std::string_view flags;  // Set apart by spaces.
  std::string_view text;
};

constexpr Advice kLlamaCppFlags[] = {
    {"-m -hf -hfr --hf-repo", "Give MODEL first: a folder of safetensors, or a hub id"},
    {"-c --ctx-size", "Use --max-model-len, which is for each request"},
    {"-ngl --gpu-layers --n-gpu-layers",
     "All layers run on the GPU. If the model is too large for that, use --cpu-offload-gb auto"},
    {"-cmoe --cpu-moe -ncmoe --n-cpu-moe -ot --override-tensor", "Use --cpu-offload-gb auto"},
    {"-np --parallel", "Use --max-num-seqs"},
    {"-b --batch-size -ub --ubatch-size", "Use --max-num-batched-tokens"},
    {"-t -tb --threads-batch", "Use --threads"},
    {"-ts --tensor-split -sm --split-mode", "Use -pp to divide the layers among GPUs, or -tp to divide each layer"},
    {"-mg --main-gpu -dev", "Use --device-ids"},
    {"-ctk --cache-type-k -ctv --cache-type-v", "Use --kv-cache-dtype fp8"},
    {"-a --alias", "Use --served-model-name"},
    {"-md --model-draft --draft --draft-max --spec-type",
     R"(Use --speculative-config '{"method":"mtp","num_speculative_tokens":3}')"},
    {"-n --predict --n-predict", "Use --max-tokens with generate and chat, and max_tokens in a request"},
    {"-p", "Use winnow generate --prompt"},
    {"-s", "Use --seed"},
    {"--chat-template-file", "Use --chat-template"},
    {"--temp --top-p --top-k --min-p --repeat-penalty",
     R"(A server takes its defaults as --override-generation-config '{"temperature":0.6}')"},
    {"-fa --flash-attn --jinja -cb --cont-batching --metrics", "Leave it out, since that is always on"},
    {"--mlock --no-mmap", "Leave it out, since weights are always copied into memory"},
};

// Insertions, deletions and replacements.
size_t EditDistance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::optional<std::string> NearestWord(std::string_view word, std::span<const std::string> known) {
  const auto distance = [&](const std::string& each) { return EditDistance(word, each); };
  const auto nearest = std::ranges::min_element(known, {}, distance);
  const size_t most = std::max<size_t>(1 + word.size() / 6, word.size() > 3 ? 2 : 1);  // Swapped letters count twice.
  return nearest != known.end() && distance(*nearest) <= most ? std::optional(*nearest) : std::nullopt;
}

std::optional<std::string_view> AdviceForLlamaCpp(std::string_view flag) {
  for (const auto& [flags, text] : kLlamaCppFlags) {
    if (std::ranges::count(SplitList(flags, ' '), flag) > 0) return text;
  }
  return std::nullopt;
}

}  // namespace winnow
