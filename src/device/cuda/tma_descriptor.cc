#include "device/cuda/tma_descriptor.h"

#include "base/error.h"
#include "device/cuda/config.h"
#include "device/cuda/driver.h"

namespace winnow::cuda {
namespace {

struct Extent {
  int cols;
  int rows;
};

bool Map(TmaDescriptor& map, CUtensorMapDataType type, void* start, Extent whole, cuuint64_t row_bytes, Extent box,
         CUtensorMapSwizzle swizzle) {
  static_assert(sizeof(TmaDescriptor) == sizeof(CUtensorMap));
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(whole.cols), static_cast<cuuint64_t>(whole.rows)};
  const cuuint32_t box_sizes[] = {static_cast<cuuint32_t>(box.cols), static_cast<cuuint32_t>(box.rows)};
  const cuuint32_t steps[] = {1, 1};
  return CallDriver<decltype(cuTensorMapEncodeTiled)>(
      "cuTensorMapEncodeTiled", reinterpret_cast<CUtensorMap*>(&map), type, 2U, start, sizes, &row_bytes, box_sizes,
      steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

}  // namespace

bool DescribeRows(TmaDescriptor& map, Bf16* values, int rows, int cols, int row_stride, int box_rows) {
  return Map(map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, values, {cols, rows}, row_stride * sizeof(Bf16),
             {kUnitCols, box_rows}, CU_TENSOR_MAP_SWIZZLE_128B);
}

void DescribeCodes(TmaDescriptor& map, const PackedMatrix& weights, int box_units, int box_tiles) {
  const int unit_cols = UnitBytes(weights.format) / kCodeColumnBytes;
  const int cols = weights.tile_stride * unit_cols;
  const bool mapped =
      Map(map, CU_TENSOR_MAP_DATA_TYPE_UINT64, weights.codes, {cols, weights.all_tiles},
          size_t{kCodeColumnBytes} * cols, {box_units * unit_cols, box_tiles}, CU_TENSOR_MAP_SWIZZLE_NONE);
  if (!mapped) throw Error("the CUDA driver cannot describe a matrix of {} tiles to the TMA", weights.all_tiles);
}

}  // namespace winnow::cuda
