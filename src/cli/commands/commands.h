#pragma once

#include "cli/command.h"

// Each is defined in the file of its name.
namespace winnow {

CommandEntry ServeCommand();
CommandEntry GenerateCommand();
CommandEntry ChatCommand();
CommandEntry PlanCommand();
CommandEntry VerifyCommand();
CommandEntry DoctorCommand();
CommandEntry BenchStepCommand();
CommandEntry BenchServeCommand();
CommandEntry BenchCompareCommand();
CommandEntry EvalGsm8kCommand();

}  // namespace winnow
