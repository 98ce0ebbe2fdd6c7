#include "cli/command.h"

#include <CLI/CLI.hpp>

#include <algorithm>
#include <array>
#include <cstdio>
#include <map>
#include <string_view>

#include "base/error.h"
#include "base/log.h"

namespace winnow {
namespace {

constexpr int kFailed = 1;
constexpr int kBadCommandLine = 2;

// vLLM's spellings as plain long options, so that one parser checks them all.
std::string Respell(std::string_view argument) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 3> kShortNames = {
      {{"-tp", "--tensor-parallel-size"}, {"-pp", "--pipeline-parallel-size"}, {"-dp", "--data-parallel-size"}}};
  const size_t end = std::min(argument.find('='), argument.size());
  std::string name(argument.substr(0, end));
  for (const auto& [short_name, long_name] : kShortNames) {
    if (name == short_name) name = long_name;
  }
  if (name.starts_with("--")) std::ranges::replace(name, '_', '-');
  return name.append(argument.substr(end));
}

bool TakesValue(const CLI::App& app, const std::string& argument) {
  const CLI::Option* option = argument.starts_with("--") ? app.get_option_no_throw(argument) : nullptr;
  if (option != nullptr) return option->get_items_expected_min() > 0;
  return std::ranges::any_of(app.get_subcommands({}), [&](const CLI::App* sub) { return TakesValue(*sub, argument); });
}

// Last first, as the parser wants them. A value that looks like a flag, as a prompt may, is left as it is.
std::vector<std::string> RespellFlags(const CLI::App& app, std::span<char* const> arguments) {
  std::vector<std::string> words;
  bool is_value = false;
  for (const char* argument : arguments) {
    words.push_back(is_value ? argument : Respell(argument));
    is_value = !is_value && TakesValue(app, words.back());
  }
  std::ranges::reverse(words);
  return words;
}

std::string WithNegation(const std::string& name) { return fmt::format("{},!--no-{}", name, name.substr(2)); }

class HelpFormatter : public CLI::Formatter {
 public:
  HelpFormatter() { column_width(42); }

  // In place of "--name,--no-name{false}".
  std::string make_option_name(const CLI::Option* option, bool is_positional) const override {
    if (option->get_fnames().empty()) return Formatter::make_option_name(option, is_positional);
    return "--[no-]" + option->get_lnames().front();
  }
};

CLI::Option* AddValue(CLI::App& app, const std::string& name, const std::string& help, Flags::Reader read) {
  const auto callback = [&app, name, read = std::move(read)](const CLI::results_t& values) {
    if (app.count(name) > 1) LogWarning("{} is given more than once, and the last counts", name);
    try {
      read(values.front());
    } catch (const FieldError& error) {
      throw CLI::ValidationError(name, error.what());
    } catch (const Error& error) {
      throw CLI::ValidationError(fmt::format("{} {}", name, error.what()));
    }
    return true;
  };
  return app.add_option(name, CLI::callback_t(callback), help);
}

void Declare(CLI::App& app, const CommandEntry& entry, std::map<const CLI::App*, Command*>& commands) {
  commands[&app] = entry.command.get();
  if (entry.command) return entry.command->Declare(Flags(app));
  app.require_subcommand(0, 1);
  for (const CommandEntry& subcommand : entry.subcommands) {
    Declare(*app.add_subcommand(subcommand.name, subcommand.summary), subcommand, commands);
  }
}

// The innermost command or group that has been named, and the words that name it.
std::pair<const CLI::App*, std::string> Chosen(const CLI::App& program) {
  const CLI::App* app = &program;
  std::string words = program.get_name();
  while (!app->get_subcommands().empty()) {
    app = app->get_subcommands().front();
    words += " " + app->get_name();
  }
  return {app, words};
}

int RefuseCommandLine(const CLI::App& program, std::string_view why) {
  fmt::print(stderr, "error: {}\nSee `{} --help`.\n", why, Chosen(program).second);
  return kBadCommandLine;
}

}  // namespace

void Flags::Positional(const std::string& name, const std::string& help, Reader read) const {
  AddValue(*app_, name, help, std::move(read));
}

void Flags::Value(const std::string& name, const std::string& value_name, const std::string& help, Reader read) const {
  AddValue(*app_, name, help, std::move(read))->take_last()->type_name(value_name)->group(heading_);
}

void Flags::List(const std::string& name, const std::string& value_name, const std::string& help,
                 std::vector<std::string>& values) const {
  app_->add_option(name, values, help)->trigger_on_parse()->type_name(value_name)->group(heading_);
}

void Flags::Switch(const std::string& name, const std::string& help, bool& value) const {
  app_->add_flag(WithNegation(name), value, help)->group(heading_);
}

void Flags::IdleSwitch(const std::string& name, const std::string& why) const {
  const auto note = [name, why](int64_t /*count*/) { LogInfo("{} has no effect. {}", name, why); };
  app_->add_flag_function(WithNegation(name), note, why)->group(heading_);
}

void Flags::IdleValue(const std::string& name, const std::string& why) const {
  Value(name, "VALUE", why, [name, why](const std::string& /*value*/) { LogInfo("{} has no effect. {}", name, why); });
}

int RunCommandLine(const CommandEntry& program, std::span<char* const> arguments) {
  CLI::App app(program.summary, program.name);
  app.set_version_flag("--version", program.name + " " WINNOW_VERSION);
  app.formatter(std::make_shared<HelpFormatter>());
  std::map<const CLI::App*, Command*> commands;
  try {
    Declare(app, program, commands);
    app.parse(RespellFlags(app, arguments));
    Command* command = commands.at(Chosen(app).first);
    if (command == nullptr) {
      fmt::print(stderr, "{}", app.help());
      return kBadCommandLine;
    }
    command->Run();
    return 0;
  } catch (const CLI::Success& help_or_version) {
    return app.exit(help_or_version);
  } catch (const CLI::ExtrasError&) {  // Its own message goes on to print the flag's value, which may be a key.
    const std::string first = app.remaining(/*recurse=*/true).front();
    return RefuseCommandLine(app, fmt::format("'{}' was not expected", first.substr(0, first.find('='))));
  } catch (const CLI::ParseError& error) {
    return RefuseCommandLine(app, error.what());
  } catch (const ReportedFailure&) {
    return kFailed;
  } catch (const std::exception& error) {
    ShowStatus("");
    fmt::print(stderr, "error: {}\n", error.what());
    return kFailed;
  }
}

}  // namespace winnow
