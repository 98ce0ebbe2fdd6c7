#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <memory>
#include <string>

#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "cli/client/figures.h"
#include "cli/commands/commands.h"

namespace winnow {
namespace {

struct Spread {
  Spread(const Json& figure, const std::string& path) {
    const JsonObject fields(figure, path);
    const auto read = [&](const char* name) {
      fields.Require(name);
      return *fields.Find<float>(name);
    };
    median = read("median");
    least = read("min");
    greatest = read("max");
  }

  double median;
  double least;
  double greatest;
};

Json ReadRun(const std::string& path) {
  Json run = ParseJsonObject(ReadTextFile(path), path);
  if (!run["summary"].is_object() || !run["workload"].is_object()) {
    throw Error("{} was not saved by `winnow bench serve`", path);
  }
  return run;
}

void WarnOfDifferences(const Json& before, const Json& after) {
  Json settings = before;
  settings.update(after);
  for (const auto& setting : settings.items()) {
    const Json first = before.value(setting.key(), Json());
    const Json second = after.value(setting.key(), Json());
    if (first != second)
      LogWarning("The runs differ in {}: {} and {}", setting.key(), DumpJson(first), DumpJson(second));
  }
}

class BenchCompare : public Command {
 public:
  void Declare(const Flags& flags) override {
    flags.Positional("BEFORE", "A file that `bench serve` saved", [this](const std::string& path) { before_ = path; });
    flags.Positional("AFTER", "Another", [this](const std::string& path) { after_ = path; });
  }

  void Run() override {
    if (after_.empty()) throw Error("BEFORE and AFTER are required");
    const Json before = ReadRun(before_);
    const Json after = ReadRun(after_);
    WarnOfDifferences(before["workload"], after["workload"]);
    const bool repeated = before.value("repeats", Json()).size() > 1 && after.value("repeats", Json()).size() > 1;

    fmt::print("{:<32}{:>12}{:>12}{:>10}\n", "", "Before", "After", "Change");
    for (const auto& figure : before["summary"].items()) {
      if (!after["summary"].contains(figure.key())) continue;
      const Spread a(figure.value(), fmt::format("{}: {}", before_, figure.key()));
      const Spread b(after["summary"][figure.key()], fmt::format("{}: {}", after_, figure.key()));
      const std::string change = a.median != 0 ? fmt::format("{:+.1f}%", 100 * (b.median / a.median - 1)) : "";
      const bool apart = repeated && (a.greatest < b.least || b.greatest < a.least);
      fmt::print("{:<32}{:>12.2f}{:>12.2f}{:>10}{}\n", FigureLabel(figure.key()), a.median, b.median, change,
                 apart ? " *" : "");
    }
    if (repeated) fmt::print("\n* The repeats of one run all lie beyond those of the other.\n");
  }

 private:
  std::string before_;
  std::string after_;
};

}  // namespace

CommandEntry BenchCompareCommand() {
  return {"compare", "Set two saved runs of `bench serve` side by side", std::make_shared<BenchCompare>()};
}

}  // namespace winnow
