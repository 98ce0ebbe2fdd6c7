#pragma once

#include <cstddef>

#include "device/cpu/panel.h"

namespace winnow::offload {

inline constexpr int kMaxSlices = 8;

// One matrix of each of a layer's experts, in the CPU's panels. Each is cut by outputs into equal slices, and a slice
// is what is cached, fetched or left to the CPU. They lie as [slice][expert], so that a NUMA node can hold some of
// each.
struct SlicedMatrix {
  cpu::Panel first;
  size_t panel_bytes = 0;
  int slice_panels = 0;
  int slices = 0;
  int experts = 0;

  WINNOW_PORTABLE int Panels() const { return slices * slice_panels; }
  WINNOW_PORTABLE int Outputs() const { return Panels() * cpu::kPanelRows; }
  WINNOW_PORTABLE size_t SliceBytes() const { return panel_bytes * slice_panels; }
  WINNOW_PORTABLE size_t ExpertBytes() const { return SliceBytes() * slices; }
  WINNOW_PORTABLE size_t Bytes() const { return ExpertBytes() * experts; }

  WINNOW_PORTABLE std::byte* Slice(int expert, int slice) const {
    return first.codes + (slice * experts + expert) * SliceBytes();
  }

  WINNOW_PORTABLE cpu::Panel PanelOf(int expert, int panel) const {
    return first.At(Slice(expert, panel / slice_panels) + panel % slice_panels * panel_bytes);
  }
};

// With a null `data`, only the sizes mean anything.
SlicedMatrix Sliced(const MatrixShape& shape, std::byte* data = nullptr);

}  // namespace winnow::offload
