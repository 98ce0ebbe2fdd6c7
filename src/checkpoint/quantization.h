#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "checkpoint/module_set.h"
#include "checkpoint/scheme.h"

namespace winnow {

// What a checkpoint says of its quantisation, whichever tool wrote it. Real configs disagree with their own tensors, so
// this decides a format only where there are none.
struct Quantization {
  struct Rule {
    Scheme scheme;
    ModuleSet modules;
  };

  std::vector<Rule> rules;  // The first that contains a module applies.
  Scheme otherwise;
  bool fp8_cache = false;

  const Scheme& Select(std::string_view module) const;
  // One that uses this packing, for whichever modules. Null if none does.
  const Scheme* FindScheme(Packing packing) const;
  bool QuantizesAnything() const;
  bool DeclaresActivations(WeightFormat format) const;  // For any module.
};

// From `quantization_config` in config.json, or else from hf_quant_config.json. Throws Error naming the file and key.
Quantization ReadQuantization(const std::filesystem::path& folder, std::string_view overrides = {});

}  // namespace winnow
