#include "engine/diagnostics/doctor.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <array>
#include <memory>

#include "base/file.h"
#include "base/json.h"
#include "cli/commands/commands.h"
#include "cli/flags/values.h"

namespace winnow {
namespace {

class Doctor : public Command {
 public:
  void Declare(const Flags& flags) override {
    flags.Value("--device-ids", "ID,...", "The GPUs to check (all)", [this](const std::string& value) {
      for (const std::string_view id : SplitList(value)) ids_.push_back(ParseInt(id, 0));
    });
    flags.Switch("--json", "Print one line of JSON, to attach to a bug report", json_);
  }

  void Run() override {
    constexpr std::array kStatusNames = {"ok", "warning", "failed"};
    Json checks = Json::array();
    bool passed = true;
    CheckMachine(ids_, [&](const Finding& finding) {
      const char* status = kStatusNames.at(static_cast<size_t>(finding.status));
      passed &= finding.status != Finding::Status::kFailed;
      checks.push_back({{"name", finding.name},
                        {"status", status},
                        {"detail", finding.detail},
                        {"advice", finding.advice.empty() ? Json() : Json(finding.advice)}});
      if (json_) return;
      fmt::print("{:<9}{}: {}\n", status, finding.name, finding.detail);
      if (!finding.advice.empty()) fmt::print("{:<9}{}.\n", "", finding.advice);
      FlushStandardOutput();
    });
    if (json_) fmt::print("{}\n", DumpJson({{"version", WINNOW_VERSION}, {"passed", passed}, {"checks", checks}}));
    if (!passed) throw ReportedFailure();
  }

 private:
  std::vector<int> ids_;
  bool json_ = false;
};

}  // namespace

CommandEntry DoctorCommand() {
  return {"doctor", "Check this machine's driver, GPUs, links and NCCL", std::make_shared<Doctor>()};
}

}  // namespace winnow
