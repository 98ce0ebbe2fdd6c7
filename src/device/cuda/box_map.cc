#include "device/cuda/box_map.h"

#include "device/cuda/config.h"
#include "device/cuda/driver.h"

namespace winnow::cuda {

bool MapBoxes(BoxMap& map, Bf16* values, int rows, int cols, int row_stride, int box_rows) {
  static_assert(sizeof(BoxMap) == sizeof(CUtensorMap));
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(cols), static_cast<cuuint64_t>(rows)};
  const cuuint64_t row_bytes = row_stride * sizeof(Bf16);
  const cuuint32_t box[] = {kUnitCols, static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t steps[] = {1, 1};
  return CallDriver<decltype(cuTensorMapEncodeTiled)>(
      "cuTensorMapEncodeTiled", reinterpret_cast<CUtensorMap*>(&map), CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2U, values,
      sizes, &row_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

}  // namespace winnow::cuda
