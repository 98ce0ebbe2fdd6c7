#pragma once

#include <cstdint>
#include <span>

// The bits of a mask, as MaskSource lays them out.
namespace winnow {

inline bool Allows(std::span<const uint32_t> mask, int32_t token) {
  return (mask[token / 32] >> (token % 32) & 1U) != 0;
}
inline void Permit(std::span<uint32_t> mask, int32_t token) { mask[token / 32] |= 1U << (token % 32); }
inline void Forbid(std::span<uint32_t> mask, int32_t token) { mask[token / 32] &= ~(1U << (token % 32)); }

}  // namespace winnow
