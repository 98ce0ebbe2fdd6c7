#include <span>

#include "cli/commands/commands.h"
#include "text/grammar/helper_main.h"
#include "text/grammar/protocol.h"

int main(int argc, char** argv) {
  if (argc == 2 && argv[1] == winnow::grammar::kHelperCommand) winnow::grammar::RunHelper();
  const winnow::CommandEntry program{
      .name = "winnow",
      .summary = "Serves sparse-attention models with speculative decoding, on NVIDIA GPUs and CPUs.",
      .subcommands = {
          winnow::ServeCommand(),
          winnow::GenerateCommand(),
          winnow::ChatCommand(),
          winnow::PlanCommand(),
          winnow::VerifyCommand(),
          winnow::DoctorCommand(),
          {.name = "bench",
           .summary = "Measure speed",
           .subcommands = {winnow::BenchStepCommand(), winnow::BenchServeCommand(), winnow::BenchCompareCommand()}},
          {.name = "eval", .summary = "Measure quality", .subcommands = {winnow::EvalGsm8kCommand()}},
      }};
  return winnow::RunCommandLine(program, std::span(argv, argc).subspan(1));
}
