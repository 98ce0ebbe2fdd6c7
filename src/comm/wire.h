#pragma once

#include <boost/pfr/core.hpp>

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <ranges>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "base/error.h"

// Plain values as bytes, for hosts that run the same version: numbers and enumerations, and strings, vectors, arrays,
// maps, optionals and aggregates of these. Fields are found by the compiler, so a new one cannot be forgotten.
// Any bytes are safe to decode. What the values mean is not checked: a host that has joined is trusted.
namespace winnow {

class WireWriter {
 public:
  template <typename T>
  void Put(const T& value) {
    if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
      bytes.append(reinterpret_cast<const char*>(&value), sizeof(T));
    } else if constexpr (std::ranges::range<T>) {
      Put(uint64_t{value.size()});
      for (const auto& element : value) Put(element);
    } else {
      boost::pfr::for_each_field(value, [this](const auto& field) { this->Put(field); });
    }
  }

  template <typename T>
  void Put(const std::optional<T>& value) {
    Put(value.has_value());
    if (value) Put(*value);
  }

  template <typename Key, typename Value>
  void Put(const std::pair<const Key, Value>& entry) {
    Put(entry.first);
    Put(entry.second);
  }

  std::string bytes;
};

class WireReader {
 public:
  explicit WireReader(std::string_view bytes) : rest_(bytes) {}

  template <typename T>
  T Take() {
    T value{};
    Get(value);
    return value;
  }

  void RequireEnd() const { Require(rest_.empty()); }

 private:
  static void Require(bool holds) {
    if (!holds) throw Error("a message from another host is malformed. All hosts must run the same build");
  }

  template <typename T>
  void Get(T& value) {
    if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
      Require(rest_.size() >= sizeof(T));
      rest_.copy(reinterpret_cast<char*>(&value), sizeof(T));
      rest_.remove_prefix(sizeof(T));
    } else if constexpr (std::ranges::range<T>) {
      // It grows as its elements arrive, so that a false size allocates nothing.
      for (auto left = Take<uint64_t>(); left > 0; --left) value.push_back(Take<typename T::value_type>());
    } else {
      boost::pfr::for_each_field(value, [this](auto& field) { this->Get(field); });
    }
  }

  void Get(bool& value) {
    const auto byte = Take<uint8_t>();
    Require(byte <= 1);
    value = byte == 1;
  }

  template <typename T, size_t kSize>
  void Get(std::array<T, kSize>& array) {
    Require(Take<uint64_t>() == kSize);
    for (T& element : array) Get(element);
  }

  template <typename T>
  void Get(std::optional<T>& value) {
    value = Take<bool>() ? std::optional(Take<T>()) : std::nullopt;
  }

  template <typename Key, typename Value>
  void Get(std::map<Key, Value>& map) {
    for (auto left = Take<uint64_t>(); left > 0; --left) {
      Key key = Take<Key>();
      Require(map.empty() || map.rbegin()->first < key);
      Get(map[std::move(key)]);
    }
  }

  std::string_view rest_;
};

template <typename T>
std::string Encode(const T& value) {
  WireWriter writer;
  writer.Put(value);
  return std::move(writer.bytes);
}

// Throws Error unless the bytes are exactly one T.
template <typename T>
T Decode(std::string_view bytes) {
  WireReader reader(bytes);
  T value = reader.Take<T>();
  reader.RequireEnd();
  return value;
}

}  // namespace winnow
