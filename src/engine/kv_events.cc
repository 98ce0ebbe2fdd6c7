#include "engine/kv_events.h"

#include <nlohmann/json.hpp>

#include <chrono>
#include <cstring>
#include <exception>
#include <span>
#include <string>
#include <utility>

#include "base/log.h"
#include "base/random.h"
#include "base/signals.h"

namespace winnow {
namespace {

using Message = nlohmann::ordered_json;

// A batch is [time, events, data-parallel rank], in MessagePack.
void Send(Publisher& publisher, Message events) try {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  std::string bytes;
  Message::to_msgpack(Message::array({now.count(), std::move(events), 0}), bytes);
  publisher.Send(std::move(bytes));
} catch (const std::exception& error) {
  LogWarning("Some KV events were not published: {}", error.what());
}

struct Encoder {
  // Each run of blocks that follow one another, or that are removed from one tier, makes one event.
  Message operator()(std::span<const CacheEvent> events) const {
    Message encoded = Message::array();
    for (const CacheEvent* last = nullptr; const CacheEvent& event : events) {
      const bool continues = last != nullptr && event.stored == last->stored && event.on_host == last->on_host &&
                             (!event.stored || event.before == last->prefix);
      if (!continues) encoded.push_back(Open(event));
      encoded.back()["block_hashes"].push_back(Hash(event.prefix));
      if (event.stored) AddText(event.text, encoded.back());
      last = &event;
    }
    return encoded;
  }

  uint64_t Hash(Prefix prefix) const { return DeriveKey(key, prefix); }

  Message Open(const CacheEvent& event) const {
    Message opened = {{"type", event.stored ? "BlockStored" : "BlockRemoved"},
                      {"medium", event.on_host ? "CPU" : "GPU"}};
    if (!event.stored) return opened;
    opened.update({{"parent_block_hash", event.before == kEmptyPrefix ? Message() : Message(Hash(event.before))},
                   {"block_size", page_tokens},
                   {"lora_id", nullptr},
                   {"lora_name", nullptr}});
    return opened;
  }

  // See Sequence::PageText.
  void AddText(const std::string& text, Message& event) const {
    std::vector<int32_t> tokens(page_tokens + (with_next ? 1 : 0));
    const size_t bytes = tokens.size() * sizeof(int32_t);
    std::memcpy(tokens.data(), text.data(), bytes);
    Message& ids = event["token_ids"];
    for (const int32_t token : std::span(tokens).first(page_tokens)) ids.push_back(token);
    event["extra_keys"].push_back(text.size() > bytes ? Message::array({text.substr(bytes)}) : Message());
    if (with_next) event["lookahead_token_ids"].push_back(Message::array({tokens.back()}));
  }

  int page_tokens;
  bool with_next;
  uint64_t key;
};

}  // namespace

KvEventPublisher::KvEventPublisher(const PublisherOptions& options, const Capacity& capacity, uint64_t key)
    : publisher_(options) {
  LogInfo("KV events, which hold the tokens of prompts and answers, are published on {}", options.endpoint);
  const Encoder encode{capacity.PageTokens(), capacity.Drafting().cache_depends_on_next_token, key};
  thread_ = std::jthread([this, encode] {
    BlockSignals();
    try {
      Send(publisher_, Message::array({{{"type", "AllBlocksCleared"}}}));
      for (;;) Send(publisher_, encode(batches_.Pop()));
    } catch (const Closed&) {
      return;
    }
  });
}

void KvEventPublisher::Publish(std::vector<CacheEvent> events) {
  if (!events.empty()) batches_.Push(std::move(events));
}

}  // namespace winnow
