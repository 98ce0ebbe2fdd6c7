#include "device/comparison.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

namespace winnow::test {
namespace {

// Two right answers differ in the order of their FP32 sums, and so now and then in which way a value is rounded.
//  - A sum of up to 16,384 terms on tensor cores, which truncate, drifts by up to 1,024 steps of 2^-24.
//  - Hopper's FP8 tensor cores truncate at about 2^-13 of the sum so far, in each of a product's four steps.
//  - The last rounding moves a value by at most one step of its type: 2^-7 of it in BF16, 2^-3 in FP8.
//  - An earlier rounding to BF16 reaches a value through a rotation or a product that keeps magnitudes, so by at most
//    a step of the row's largest value.
//  - Over a row, even if the two round quite independently, each rounding adds an RMS error of under half a step.
constexpr double kSumError = 0x1p-14;
constexpr double kFp8SumError = 0x1p-11;
constexpr double kBf16Step = 0x1p-7;

double Step(Precision precision) {
  if (precision == Precision::kFp8) return 0x1p-3;
  return precision == Precision::kBf16 ? kBf16Step : 0;
}

// What is wrong with one output, over all rows.
class Report {
 public:
  void Value(size_t row, size_t col, double actual, double expected, double allowed) {
    if (values_++ < 3) {
      examples_ += fmt::format(" [{},{}] {:.7g} for {:.7g} (+-{:.2g});", row, col, actual, expected, allowed);
    }
    nans_ += std::isnan(actual) ? 1 : 0;
    rows_.insert(row);
    first_col_ = std::min(first_col_, col);
    last_col_ = std::max(last_col_, col);
  }

  void Rms(size_t row, double error, double allowed) {
    rows_.insert(row);
    if (!(error <= worst_rms_))
      rms_ = fmt::format(" relative RMS error {:.2g} (+-{:.2g}) in row {}", error, allowed, row);
    worst_rms_ = std::max(worst_rms_, error);
  }

  std::string Describe(const std::string& name) const {
    if (rows_.empty()) return "";
    std::string text =
        fmt::format("\n  {}: {} rows wrong, in {}..{};", name, rows_.size(), *rows_.begin(), *rows_.rbegin());
    if (values_ > 0)
      text += fmt::format(" {} values ({} NaN) in columns {}..{};", values_, nans_, first_col_, last_col_);
    return text + examples_ + rms_;
  }

 private:
  size_t values_ = 0;
  size_t nans_ = 0;
  std::set<size_t> rows_;
  size_t first_col_ = SIZE_MAX;
  size_t last_col_ = 0;
  double worst_rms_ = 0;
  std::string examples_;
  std::string rms_;
};

void CompareWithinRounding(const Output& actual, const Doubles& expected, size_t row, Report& report) {
  if (actual.precision == Precision::kCheckedByRunner) return;
  const bool exact = actual.precision == Precision::kExact;
  const double step = Step(actual.precision);
  const double sum_error = actual.precision == Precision::kFp8Sum ? kFp8SumError : kSumError;
  double peak = 0;
  for (const double value : expected) peak = std::max(peak, std::abs(value));
  const double floor = exact ? 0 : (sum_error + actual.roundings_before * kBf16Step) * peak;

  double errors = 0;
  double squares = 0;
  for (size_t col = 0; col < expected.size(); ++col) {
    double value = actual.values[col];
    if (actual.precision == Precision::kFloatTimesScale) {
      for (const double other : {value / 2, value * 2}) {
        if (std::abs(other - expected[col]) < std::abs(value - expected[col])) value = other;
      }
    }
    const double error = std::abs(value - expected[col]);
    const double allowed = floor + step * std::abs(expected[col]);
    if (!(error <= allowed)) report.Value(row, col, value, expected[col], allowed);
    errors += error * error;
    squares += expected[col] * expected[col];
  }
  const double allowed = sum_error + std::sqrt(step * step + actual.roundings_before * kBf16Step * kBf16Step) / 2;
  if (!exact && errors > allowed * allowed * squares) report.Rms(row, std::sqrt(errors / squares), allowed);
}

void CompareBits(const Output& actual, const Doubles& expected, size_t row, Report& report) {
  for (size_t col = 0; col < expected.size(); ++col) {
    const double value = actual.values[col];
    if (std::isnan(value) || std::bit_cast<uint64_t>(value) != std::bit_cast<uint64_t>(expected[col])) {
      report.Value(row, col, value, expected[col], 0);
    }
  }
}

bool RoutedAlike(const RowOutputs& actual, const RowOutputs& expected) {
  return !expected.contains("experts") || actual.at("experts").values == expected.at("experts").values;
}

template <typename Compare>
std::string Differences(const Outputs& actual, const Outputs& expected, size_t near_ties, const Compare& compare) {
  std::map<std::string, Report> reports;
  for (size_t row = 0; row < expected.size(); ++row) {
    if (near_ties > 0 && !RoutedAlike(actual.at(row), expected[row])) {
      --near_ties;
      continue;
    }
    for (const auto& [name, output] : expected[row]) {
      const Output& other = actual.at(row).at(name);
      if (other.values.size() != output.values.size()) return name + " has the wrong size";
      compare(other, output.values, row, reports[name]);
    }
  }
  std::string text = reports.empty() ? "nothing was compared" : "";
  for (const auto& [name, report] : reports) text += report.Describe(name);
  return text;
}

}  // namespace

// The runner has checked each choice of experts, so a different one is a near tie. A few such rows are left out.
std::string DifferencesBeyondRounding(const Outputs& actual, const Outputs& expected) {
  return Differences(actual, expected, CeilDiv(expected.size(), size_t{50}), CompareWithinRounding);
}

std::string DifferencesInBits(const Outputs& actual, const Outputs& expected) {
  return Differences(actual, expected, 0, CompareBits);
}

double RelativeError(const Doubles& actual, const Doubles& expected) {
  double errors = 0;
  double squares = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    errors += std::pow(actual.at(i) - expected[i], 2);
    squares += std::pow(expected[i], 2);
  }
  return std::sqrt(errors / squares);
}

double LeastEqualShare(const Outputs& actual, const Outputs& expected) {
  std::map<std::string, std::pair<double, double>> counts;
  for (size_t row = 0; row < expected.size(); ++row) {
    for (const auto& [name, output] : expected[row]) {
      const Output& other = actual.at(row).at(name);
      if (other.precision != Precision::kBf16) continue;
      auto& [equal, all] = counts[name];
      for (size_t col = 0; col < output.values.size(); ++col, ++all) {
        equal += other.values[col] == output.values[col] ? 1 : 0;
      }
    }
  }
  double least = 1;
  for (const auto& [name, count] : counts) least = std::min(least, count.first / count.second);
  return least;
}

}  // namespace winnow::test
