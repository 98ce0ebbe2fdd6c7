#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <thread>

#include "base/numeric.h"
#include "builtins.h"

// Stands in for the header of this name, whose comments say what each instruction does.
namespace winnow::cuda {

inline std::byte* DynamicShared() { return emulator::SharedMemory(); }

inline void ReleaseSuccessor() {}
inline void AwaitPredecessor() {}
inline void PrefetchToL2(const void* /*address*/) {}

inline void RaiseCount(unsigned* count, unsigned by) { *count += by; }
inline unsigned ReadCount(const unsigned* count) { return *count; }

inline void SetHostFlag(uint32_t* flag, uint32_t value) { std::atomic_ref(*flag).store(value); }

inline uint32_t ReadHostFlag(const uint32_t* flag) {
  std::this_thread::yield();
  return std::atomic_ref(*const_cast<uint32_t*>(flag)).load();
}

inline void StoreVolatile(uint4* to, uint4 value) {
  if (!emulator::SendPacket(to, sizeof value)) return;
  const auto halves = std::bit_cast<std::array<uint64_t, 2>>(value);
  for (int i = 0; i < 2; ++i) std::atomic_ref(reinterpret_cast<uint64_t*>(to)[i]).store(halves[i]);
}

inline uint4 LoadVolatile(const uint4* from) {
  emulator::NoteLoad();
  auto* halves = reinterpret_cast<uint64_t*>(const_cast<uint4*>(from));
  return std::bit_cast<uint4>(std::array{std::atomic_ref(halves[0]).load(), std::atomic_ref(halves[1]).load()});
}

inline void CopyAsync(void* to, const void* from, bool present = true) {
  emulator::StartCopy(to, present ? from : nullptr, 16);
}

template <typename T>
void CopyAsyncIf(bool wanted, T* to, const T* from) {
  if (wanted) emulator::StartCopy(to, from, sizeof(T));
}

using OpaquePlace = uint4*;
auto* Opaque(auto* place) { return place; }
inline void KeepInMemory(void* /*array*/) {}
inline void CopyOnceIf(bool wanted, OpaquePlace to, const uint4* from) { CopyAsyncIf(wanted, to, from); }

using emulator::CommitCopies;

template <int kPending>
void AwaitCopies() {
  emulator::AwaitCopies(kPending);
}

inline float HalfOf(uint32_t pair, int half) { return ToFloat(Bf16{static_cast<uint16_t>(pair >> 16 * half)}); }
inline uint32_t PackBf16(float low, float high) { return ToBf16(low).bits | uint32_t{ToBf16(high).bits} << 16; }

// It rounds each sum to nearest, where a tensor core truncates.
inline void Mma(float (&sums)[4], const uint4& a, uint32_t b0, uint32_t b1) {
  struct {
    float* sums;
    uint32_t a[4], b[2];
  } mine = {sums, {a.x, a.y, a.z, a.w}, {b0, b1}};
  emulator::Meet(mine, [](auto lane) {
    float left[16][16];
    float right[16][8];
    for (unsigned i = 0; i < emulator::kLanes; ++i) {
      for (int j = 0; j < 8; ++j)
        left[i / 4 + j / 2 % 2 * 8][i % 4 * 2 + j % 2 + j / 4 * 8] = HalfOf(lane(i).a[j / 2], j % 2);
      for (int j = 0; j < 4; ++j) right[i % 4 * 2 + j % 2 + j / 2 * 8][i / 4] = HalfOf(lane(i).b[j / 2], j % 2);
    }
    for (int row = 0; row < 16; ++row) {
      float products[8] = {};
      for (int k = 0; k < 16; ++k) {
        for (int col = 0; col < 8; ++col) products[col] += left[row][k] * right[k][col];
      }
      for (int col = 0; col < 8; ++col) lane(row % 8 * 4 + col / 2).sums[row / 8 * 2 + col % 2] += products[col];
    }
  });
}

template <bool kTransposed>
uint4 LoadFourMatrices(const Bf16* row) {
  struct {
    const uint4* row;
    Bf16 values[4][2];
  } mine = {reinterpret_cast<const uint4*>(row), {}};
  emulator::Meet(mine, [](auto lane) {
    for (unsigned i = 0; i < 32; ++i) {
      Bf16 line[8];
      const uint4 words = *lane(i).row;
      std::memcpy(line, &words, sizeof words);
      for (unsigned col = 0; col < 8; ++col) {
        const unsigned major = kTransposed ? col : i % 8;
        const unsigned minor = kTransposed ? i % 8 : col;
        lane(major * 4 + minor / 2).values[i / 8][minor % 2] = line[col];
      }
    }
  });
  return std::bit_cast<uint4>(mine.values);
}

inline uint4 LoadMatrices(const Bf16* row) { return LoadFourMatrices<false>(row); }
inline uint4 LoadMatricesTransposed(const Bf16* row) { return LoadFourMatrices<true>(row); }

inline uint32_t PermuteBytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t picked = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const uint32_t byte = (uint64_t{high} << 32 | low) >> 8 * (selector & 7) & 0xFF;
    picked |= ((selector & 8) != 0 ? byte / 0x80 * 0xFF : byte) << 8 * i;
  }
  return picked;
}

inline uint32_t MaskAndSet(uint32_t value, uint32_t mask, uint32_t bits) { return (value & mask) | bits; }

template <int kHalf>
int DotPairs(int pair, uint32_t bytes, int sum) {
  return sum + static_cast<int16_t>(pair) * static_cast<uint8_t>(bytes >> 16 * kHalf) +
         (pair >> 16) * static_cast<uint8_t>(bytes >> 16 * kHalf >> 8);
}

inline uint32_t FmaBf16(uint32_t a, uint32_t b, uint32_t c) {
  return PackBf16(HalfOf(a, 0) * HalfOf(b, 0) + HalfOf(c, 0), HalfOf(a, 1) * HalfOf(b, 1) + HalfOf(c, 1));
}

inline uint32_t RepeatHalf(uint32_t pair, bool high) { return (high ? pair >> 16 : pair & 0xFFFF) * 0x10001; }

inline float2 UnpackF16(uint32_t pair) {
  return {ToFloat(F16{static_cast<uint16_t>(pair)}), ToFloat(F16{static_cast<uint16_t>(pair >> 16)})};
}

inline float Exp2(float x) { return x < -126 ? 0 : exp2f(x); }

}  // namespace winnow::cuda
