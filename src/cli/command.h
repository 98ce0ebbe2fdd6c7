#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "cli/flags/arguments.h"

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

// Commands and their flags. Only command.cc sees CLI11, which is slow to compile.
namespace winnow {

// Declares a command's flags. Those given twice take their last value.
class Flags {
 public:
  // Reads one value. It throws Error with what follows the flag's name in a sentence: "must be...".
  using Reader = std::function<void(const std::string&)>;

  explicit Flags(CLI::App& app, std::string heading = "Options") : app_(&app), heading_(std::move(heading)) {}

  // The same command's flags, listed under another heading of its help.
  Flags Under(std::string heading) const { return Flags(*app_, std::move(heading)); }

  void Positional(const std::string& name, const std::string& help, Reader read) const;
  void Value(const std::string& name, const std::string& value_name, const std::string& help, Reader read) const;
  void List(const std::string& name, const std::string& value_name, const std::string& help,
            std::vector<std::string>& values) const;
  // It also gets a form that starts with --no-.
  void Switch(const std::string& name, const std::string& help, bool& value) const;
  void Switch(const std::string& name, const std::string& help, std::optional<bool>& value) const;
  // A switch that turns `value` off.
  void Disabling(const std::string& name, const std::string& help, bool& value) const;

  // A flag of vLLM's that is accepted, with a line in the log to say why it does nothing here. Only --help=all
  // lists it.
  void Idle(const std::string& name, Arity arity, const std::string& why) const;
  // One that is refused with the reason, unless it is a switch that is turned off. The help leaves it out.
  void Refuse(const std::string& name, Arity arity, const std::string& why) const;
  // The same for one with a value, unless that is among those that ask for what is done anyway.
  void RefuseUnless(const std::string& name, const std::vector<std::string_view>& accepted,
                    const std::string& why) const;

  // Once the command line has been read: those that it gave, of the flags under other headings than this one.
  std::vector<std::string> GivenElsewhere() const;

 private:
  CLI::App* app_;
  std::string heading_;
};

// Ends a command with status 1, when its output has already said why.
struct ReportedFailure : std::exception {};

class Command {
 public:
  virtual ~Command() = default;
  virtual void Declare(const Flags& flags) = 0;
  // Throws Error or ReportedFailure.
  virtual void Run() = 0;
};

struct CommandEntry {
  std::string name;
  std::string summary;
  std::shared_ptr<Command> command;       // Null for a group.
  std::vector<CommandEntry> subcommands;  // Of a group.
  std::vector<std::string> examples;      // Whole command lines, with which its help opens.
};

// Runs the command of the group `program` that `arguments` name. Returns the exit status: 2 for a bad command line,
// and 1 for any other failure. After --complete, it only prints what the last word could become, for shells.
int RunCommandLine(const CommandEntry& program, std::span<char* const> arguments);

}  // namespace winnow
