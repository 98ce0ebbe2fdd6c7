#include "text/grammar/serialization.h"

#include <compiled_grammar_impl.h>
#include <grammar_impl.h>

#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

namespace winnow::grammar {
namespace {

using xgrammar::AdaptiveTokenMask;
using xgrammar::DynamicBitset;

template <typename Mask>
auto Fields(Mask& mask) {
  return std::tie(mask.store_type, mask.accepted_indices, mask.rejected_indices, mask.accepted_bitset,
                  mask.uncertain_indices, mask.repeat_interior_char_counts, mask.repeat_interior_bitsets,
                  mask.repeat_exit_tokens);
}

class Writer {
 public:
  explicit Writer(std::string& bytes) : bytes_(bytes) {}

  template <typename... Values>
  void operator()(const Values&... values) {
    (Put(values), ...);
  }

 private:
  template <typename T>
  void Put(const T& plain) {
    static_assert(std::is_trivially_destructible_v<T>);
    bytes_.append(reinterpret_cast<const char*>(&plain), sizeof(T));
  }

  template <typename T>
  void Put(const std::vector<T>& list) {
    Put(list.size());
    if constexpr (std::is_trivially_destructible_v<T>) {
      bytes_.append(reinterpret_cast<const char*>(list.data()), list.size() * sizeof(T));
    } else {
      for (const T& each : list) Put(each);
    }
  }

  void Put(const DynamicBitset& bits) {
    std::vector<uint32_t> words(DynamicBitset::GetBufferSize(bits.Size()));
    if (!words.empty()) DynamicBitset(bits.Size(), words.data()) = bits;
    (*this)(bits.Size(), words);
  }

  std::string& bytes_;
};

class Reader {
 public:
  explicit Reader(std::string_view bytes) : bytes_(bytes) {}

  template <typename... Values>
  void operator()(Values&... values) {
    (Get(values), ...);
  }

  template <typename T>
  T Take() {
    T value{};
    Get(value);
    return value;
  }

 private:
  void Copy(void* to, size_t size) { bytes_.remove_prefix(bytes_.copy(static_cast<char*>(to), size)); }

  template <typename T>
  void Get(T& plain) {
    Copy(&plain, sizeof(T));
  }

  template <typename T>
  void Get(std::vector<T>& list) {
    list.resize(Take<size_t>());
    if constexpr (std::is_trivially_destructible_v<T>) {
      Copy(list.data(), list.size() * sizeof(T));
    } else {
      for (T& each : list) Get(each);
    }
  }

  void Get(DynamicBitset& bits) {
    const auto size = Take<int>();
    auto words = Take<std::vector<uint32_t>>();
    const DynamicBitset view(size, words.data());
    if (size > 0) bits = view;
  }

  std::string_view bytes_;
};

}  // namespace

void Serialize(const xgrammar::CompiledGrammar& compiled, std::string& bytes) {
  Writer write(bytes);
  const auto rest = std::make_shared<xgrammar::Grammar::Impl>(*compiled->grammar.ImplPtr());
  const auto rules = std::exchange(rest->per_rule_fsms, {});
  rest->optimized = false;  // Or the reader would insist on those.
  const std::string json = xgrammar::Grammar(rest).SerializeJSON();
  write(std::vector(json.begin(), json.end()));
  for (const auto& rule : rules) {
    write(rule->GetFsm().GetStart(), rule->GetFsm().GetEnds(), rule->GetEdgeNum(), rule->GetNodeNum());
  }
  write(compiled->adaptive_token_mask_cache.size());
  for (const auto& [state, mask] : compiled->adaptive_token_mask_cache) {
    write(state);
    std::apply(write, Fields(mask));
  }
}

xgrammar::CompiledGrammar Deserialize(std::string_view bytes, const xgrammar::TokenizerInfo& tokens) {
  Reader read(bytes);
  const auto compiled = std::make_shared<xgrammar::CompiledGrammar::Impl>();
  compiled->tokenizer_info = tokens;
  const auto json = read.Take<std::vector<char>>();
  xgrammar::Grammar& grammar = compiled->grammar =
      std::get<xgrammar::Grammar>(xgrammar::Grammar::DeserializeJSON({json.begin(), json.end()}));
  grammar->optimized = true;
  for (int rule = 0; rule < grammar->NumRules(); ++rule) {
    int start = 0;
    std::vector<int32_t> ends;
    int edges = 0;
    int nodes = 0;
    read(start, ends, edges, nodes);
    grammar->per_rule_fsms.emplace_back(
        std::in_place, xgrammar::CompactFSMWithStartEnd(grammar->complete_fsm, start, ends), edges, nodes);
  }
  for (auto masks = read.Take<size_t>(); masks > 0; --masks) {
    AdaptiveTokenMask& mask = compiled->adaptive_token_mask_cache[read.Take<xgrammar::ParserState>()];
    std::apply(read, Fields(mask));
  }
  return xgrammar::CompiledGrammar(compiled);
}

}  // namespace winnow::grammar
