#pragma once

#include <type_traits>

#include "device/cuda/gemm_library.h"
#include "device/cuda/stream.h"

// CUTLASS's headers need this order, and they turn on a warning that ours would fail.
// clang-format off
#include <cutlass/cutlass.h>
#include <cute/tensor.hpp>
#include <cutlass/detail/blockwise_scale_layout.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
// clang-format on

// A LibraryGemm as a grouped GEMM of CUTLASS, for any architecture. The weights are its A operand, so that each output
// can have scales of its own.
namespace winnow::cuda::grouped {

// What an architecture chooses for a format. The tile is outputs by rows by 128 bytes of columns, unless it says so.
template <typename ItsArch, WeightFormat kItsFormat, typename ItsMainloop, typename ItsEpilogue, int kOutputs,
          int kRows, int kClusterBlocks, int kCols = 1024 / BitsPerWeight(kItsFormat)>
struct Tuning {
  static constexpr WeightFormat kFormat = kItsFormat;
  using Arch = ItsArch;
  using MainloopSchedule = ItsMainloop;
  using EpilogueSchedule = ItsEpilogue;
  using Tile = cute::Shape<cute::Int<kOutputs>, cute::Int<kRows>, cute::Int<kCols>>;
  using Cluster = cute::Shape<cute::Int<kClusterBlocks>, cute::_1, cute::_1>;
};

using RowMajor = cutlass::layout::RowMajor;
using ColumnMajor = cutlass::layout::ColumnMajor;
using ProblemShape = cutlass::gemm::GroupProblemShape<cute::Shape<int, int, int>>;

template <WeightFormat>
struct Operands {
  using Element = cutlass::bfloat16_t;
  using Class = cutlass::arch::OpClassTensorOp;
  using WeightLayout = RowMajor*;
  using InputLayout = ColumnMajor*;
};

template <>
struct Operands<WeightFormat::kFp8> {
  using Element = cutlass::float_e4m3_t;
  using Class = cutlass::arch::OpClassTensorOp;
  using Scale = float;
  using Scales = cutlass::detail::Sm1xxBlockwiseScaleConfig<1, 128, kFp8StageCols>;
  using WeightLayout = cute::tuple<RowMajor*, decltype(Scales::deduce_layoutSFA())*>;
  using InputLayout = cute::tuple<ColumnMajor*, decltype(Scales::deduce_layoutSFB())*>;
};

template <>
struct Operands<WeightFormat::kFp4> {
  using Element = cutlass::nv_float4_t<cutlass::float_e2m1_t>;
  using Class = cutlass::arch::OpClassBlockScaledTensorOp;
  using Scale = cutlass::float_ue4m3_t;
  using Scales = cutlass::detail::Sm1xxBlockScaledConfig<kFp4Group>;
  using WeightLayout = RowMajor*;
  using InputLayout = ColumnMajor*;
};

template <typename Tuned>
struct KernelOf {
  using Sides = Operands<Tuned::kFormat>;
  static constexpr int kAlignment = 128 / BitsPerWeight(Tuned::kFormat);

  using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
      typename Tuned::Arch, typename Sides::Class, typename Tuned::Tile, typename Tuned::Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, ColumnMajor*, 8, cutlass::bfloat16_t,
      ColumnMajor*, 8, typename Tuned::EpilogueSchedule>::CollectiveOp;

  using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
      typename Tuned::Arch, typename Sides::Class, typename Sides::Element, typename Sides::WeightLayout, kAlignment,
      typename Sides::Element, typename Sides::InputLayout, kAlignment, float, typename Tuned::Tile,
      typename Tuned::Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      typename Tuned::MainloopSchedule>::CollectiveOp;

  using Kernel = cutlass::gemm::kernel::GemmUniversal<ProblemShape, Mainloop, Epilogue>;
};

// CUTLASS reads each group's shape, places and strides from arrays on the device. These start the scratch memory.
template <typename Tuned>
struct Groups {
  using Kernel = KernelOf<Tuned>::Kernel;
  using Arguments = Kernel::MainloopArguments;
  template <typename Pointer>
  using Array = std::remove_const_t<std::remove_pointer_t<Pointer>>[kMaxLibraryGroups];

  Array<ProblemShape::UnderlyingProblemShape*> shapes;
  Array<decltype(Arguments::ptr_A)> weights;
  Array<decltype(Arguments::dA)> weight_strides;
  Array<decltype(Arguments::ptr_B)> inputs;
  Array<decltype(Arguments::dB)> input_strides;
  Array<cutlass::bfloat16_t**> outputs;
  Array<typename Kernel::StrideD> output_strides;

  __device__ void Describe(const LibraryGemm& gemm, int group) {
    const int64_t outputs_in_row = gemm.weights.rows;
    shapes[group] = {gemm.weights.rows, gemm.groups[group].rows, gemm.weights.cols};
    Point(weights[group], gemm.weights.Codes(gemm.groups[group].weights));
    Point(inputs[group], gemm.inputs.Codes(group));
    Point(outputs[group], gemm.out + group * gemm.inputs.rows * outputs_in_row);
    cute::get<0>(weight_strides[group]) = cute::get<0>(input_strides[group]) = gemm.weights.cols;
    cute::get<1>(output_strides[group]) = outputs_in_row;
  }

  Arguments MainloopArguments() { return {weights, weight_strides, inputs, input_strides}; }

  template <typename T>
  __device__ static void Point(T*& pointer, void* place) {
    pointer = static_cast<T*>(place);
  }
};

template <typename Tuned>
struct ScaledGroups : Groups<Tuned> {
  using Base = Groups<Tuned>;
  using Sides = Operands<Tuned::kFormat>;
  using Arguments = Base::Arguments;

  const Sides::Scale* weight_scales[kMaxLibraryGroups];
  Base::template Array<decltype(Arguments::layout_SFA)> weight_layouts;
  const Sides::Scale* input_scales[kMaxLibraryGroups];
  Base::template Array<decltype(Arguments::layout_SFB)> input_layouts;

  __device__ void Describe(const LibraryGemm& gemm, int group) {
    Base::Describe(gemm, group);
    const auto shape = cute::append<4>(this->shapes[group], 1);
    Base::Point(weight_scales[group], gemm.weights.Scales(gemm.groups[group].weights));
    Base::Point(input_scales[group], gemm.inputs.Scales(group));
    weight_layouts[group] = Sides::Scales::tile_atom_to_shape_SFA(shape);
    input_layouts[group] = Sides::Scales::tile_atom_to_shape_SFB(shape);
  }

  Arguments MainloopArguments() {
    return {this->weights, this->weight_strides, this->inputs, this->input_strides,
            weight_scales, weight_layouts,       input_scales, input_layouts};
  }
};

template <typename Tuned>
using GroupsOf = std::conditional_t<Tuned::kFormat == WeightFormat::kBf16, Groups<Tuned>, ScaledGroups<Tuned>>;

// A block for each group. CUTLASS wants scales for FP8 inputs too, so they get ones.
template <typename Tuned>
__global__ void DescribeGroupsKernel(const LibraryGemm gemm) {
  if (threadIdx.x == 0) reinterpret_cast<GroupsOf<Tuned>*>(gemm.scratch)->Describe(gemm, blockIdx.x);
  if constexpr (Tuned::kFormat == WeightFormat::kFp8) {
    const int count = CeilDiv(gemm.inputs.rows, 128) * (gemm.inputs.cols / kFp8StageCols);
    auto* const scales = reinterpret_cast<float*>(gemm.inputs.Scales(blockIdx.x));
    for (int i = threadIdx.x; i < count; i += blockDim.x) scales[i] = 1;
  }
}

template <typename Tuned>
void LaunchKernel(const LibraryGemm& gemm) {
  using Adapter = cutlass::gemm::device::GemmUniversalAdapter<typename KernelOf<Tuned>::Kernel>;
  constexpr size_t kGroupBytes = RoundUp<size_t>(sizeof(GroupsOf<Tuned>), 256);
  const auto stream = static_cast<cudaStream_t>(gemm.stream);
  auto* const groups = reinterpret_cast<GroupsOf<Tuned>*>(gemm.scratch);
  cutlass::KernelHardwareInfo hardware;
  hardware.sm_count = gemm.multiprocessors;
  Check(cudaGetDevice(&hardware.device_id), "asking for the GPU");
  const typename Adapter::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGrouped,
                                              {gemm.count, groups->shapes, nullptr},
                                              groups->MainloopArguments(),
                                              {{}, nullptr, nullptr, groups->outputs, groups->output_strides},
                                              hardware};
  if (kGroupBytes + Adapter::get_workspace_size(arguments) > kLibraryScratchBytes) ThrowCutlassError("too little room");

  DescribeGroupsKernel<Tuned><<<gemm.count, 128, 0, stream>>>(gemm);
  Check(cudaGetLastError(), "launching a kernel");
  cutlass::Status status = Adapter::can_implement(arguments);
  if (status == cutlass::Status::kSuccess) status = Adapter().run(arguments, gemm.scratch + kGroupBytes, stream);
  if (status != cutlass::Status::kSuccess) ThrowCutlassError(cutlassGetStatusString(status));
}

// With whichever of the tunings has the GEMM's format.
template <typename... Tunings>
void Launch(const LibraryGemm& gemm) {
  const bool found = ((gemm.weights.format == Tunings::kFormat && (LaunchKernel<Tunings>(gemm), true)) || ...);
  if (!found) ThrowCutlassError("it has no kernel for that format on this GPU");
}

}  // namespace winnow::cuda::grouped
