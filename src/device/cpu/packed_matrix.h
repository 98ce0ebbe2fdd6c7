#pragma once

#include <cstddef>
#include <cstdint>

#include "device/cpu/panel.h"
#include "device/cpu/thread_pool.h"
#include "device/device.h"
#include "device/dummy.h"

// Whole matrices in the CPU's panels. The last panel is padded, and a gated matrix has its gate panels first.
namespace winnow::cpu {

inline int PanelCount(const MatrixShape& shape) { return CeilDiv(shape.rows, kPanelRows); }

// `index` chooses among the matrix's heads or experts.
Panel PanelOf(const Matrix& matrix, int index, int panel);

size_t PanelBytes(const MatrixShape& shape);
size_t PackedBytes(const MatrixShape& shape);

// Fills a panel with the source's outputs from `first` on. Past the last, it repeats that one.
void PackPanel(const Panel& panel, const HostMatrix& source, bool transposed, int first);
// `first_row` counts through all of a Matrix's heads or experts.
void RandomizePanel(const Panel& panel, const DummyWeights& dummy, uint64_t key, int64_t first_row);

void Pack(ThreadPool& pool, const Matrix& matrix, int index, const HostMatrix& source, Placement placement);
void PackRandom(ThreadPool& pool, const Matrix& matrix, float deviation, uint64_t key);

}  // namespace winnow::cpu
