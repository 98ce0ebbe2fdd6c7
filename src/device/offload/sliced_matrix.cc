#include "device/offload/sliced_matrix.h"

#include "base/error.h"
#include "device/cpu/packed_matrix.h"

namespace winnow::offload {

constexpr size_t kBusLineBytes = 128;  // A GPU reads host memory fastest in whole lines.

SlicedMatrix Sliced(const MatrixShape& shape, std::byte* data) {
  WINNOW_CHECK(shape.rows % cpu::kPanelRows == 0 && !shape.transposed);
  const int panels = cpu::PanelCount(shape);
  int slices = kMaxSlices;
  while (panels % slices != 0) --slices;
  return {cpu::PanelOf({shape, data}, 0, 0), RoundUp(cpu::PanelBytes(shape), kBusLineBytes), panels / slices, slices,
          shape.count};
}

}  // namespace winnow::offload
