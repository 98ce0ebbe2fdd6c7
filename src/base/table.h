#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <string>
#include <vector>

namespace winnow {

using TableRow = std::vector<std::string>;

// Each column is as wide as its widest cell. The last is text, and the others are aligned to the right.
inline void AppendTable(const std::vector<TableRow>& rows, std::vector<std::string>& lines) {
  std::vector<size_t> widths(rows.front().size() - 1);
  for (const TableRow& row : rows) {
    for (size_t i = 0; i < widths.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  for (const TableRow& row : rows) {
    std::string& line = lines.emplace_back();
    for (size_t i = 0; i < widths.size(); ++i) line += fmt::format("{:>{}}  ", row[i], widths[i]);
    line += row.back();
  }
}

}  // namespace winnow
