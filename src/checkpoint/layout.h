#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "checkpoint/modules.h"
#include "checkpoint/quantization.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/scheme.h"

// The tensors that hold a matrix in each packing. One table serves to list them, to recognise them and to check them.
namespace winnow {

enum class Role : uint8_t { kCodes, kScales, kZeroPoints, kGroupIndex, kFactor, kShape, kInputScale };
inline constexpr size_t kRoles = 7;

// A matrix's tensors, of checked types and shapes.
struct MatrixTensors {
  Scheme scheme;
  std::array<const Tensor*, kRoles> tensors{};  // Null where there is none.

  const Tensor* operator[](Role role) const { return tensors[static_cast<size_t>(role)]; }
};

// What the config alone says of a matrix, and the tensors that it would then have.
Scheme DeclaredScheme(const Module& module, const Quantization& quantization);
std::vector<TensorInfo> ListTensors(const Module& module, const Scheme& scheme);

// The tensors decide the packing. Where the config gives this module that packing, they must also have its bits and
// groups. Throws Error naming the tensor.
MatrixTensors FindTensors(const Module& module, const TensorFiles& files, const Quantization& quantization);

// Whether a table of each column's group differs from the plain order. Throws Error if it names no group.
bool Scatters(const Tensor& group_index, int group_cols);

// Throws Error unless the tensor has the expected type and shape. One float type stands for any of the three.
void CheckTensor(const Tensor& tensor, const TensorInfo& expected);

}  // namespace winnow
