#include "cli/command.h"

#include <fmt/format.h>
#include <CLI/CLI.hpp>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <string_view>

#include "base/environment.h"
#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "cli/flags/suggestions.h"
#include "cli/terminal/answer_printer.h"
#include "cli/version.h"

namespace winnow {
namespace {

constexpr int kFailed = 1;
constexpr int kBadCommandLine = 2;
constexpr const char* kIdleHeading = "Accepted, with no effect";
constexpr std::string_view kHelpAll = "--help=all";

void ReadLogLevel() {
  const std::string name = Variable("VLLM_LOGGING_LEVEL").value_or("INFO");
  const std::optional<LogLevel> level = FindLogLevel(name);
  if (!level) throw Error("VLLM_LOGGING_LEVEL must be DEBUG, INFO, WARNING, ERROR or CRITICAL, but is '{}'.", name);
  SetLogLevel(*level);
}

FlagTable ListFlags(const CLI::App& app) {
  FlagTable flags;
  for (const CLI::Option* option : app.get_options()) {
    const int most = option->get_items_expected_max();
    const Arity arity = most == 0 ? Arity::kSwitch : most == 1 ? Arity::kValue : Arity::kList;
    for (const std::string& name : option->get_lnames()) flags["--" + name] = arity;
  }
  return flags;
}

std::string WithNegation(const std::string& name) { return fmt::format("{},!--no-{}", name, name.substr(2)); }

class HelpFormatter : public CLI::Formatter {
 public:
  explicit HelpFormatter(bool lists_idle_flags) : lists_idle_flags_(lists_idle_flags) { column_width(42); }

  std::string make_group(std::string group, bool is_positional,
                         std::vector<const CLI::Option*> options) const override {
    if (group != kIdleHeading || lists_idle_flags_) return Formatter::make_group(group, is_positional, options);
    return fmt::format("\n{} more of vLLM's flags are accepted, with no effect. {} lists them.\n", options.size(),
                       kHelpAll);
  }

  // In place of "--name,--no-name{false}".
  std::string make_option_name(const CLI::Option* option, bool is_positional) const override {
    if (option->get_fnames().empty()) return Formatter::make_option_name(option, is_positional);
    return "--[no-]" + option->get_lnames().front();
  }

 private:
  bool lists_idle_flags_;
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

// A flag whose values do not matter. `given` learns only whether a switch was last turned off.
CLI::Option* AddAny(CLI::App& app, const std::string& name, Arity arity, const std::string& help,
                    const std::function<void(bool)>& given) {
  if (arity == Arity::kSwitch) {
    return app.add_flag_function(WithNegation(name), [given](int64_t count) { given(count > 0); }, help)->take_last();
  }
  const auto callback = [given](const CLI::results_t& /*values*/) {
    given(true);
    return true;
  };
  CLI::Option* option = app.add_option(name, CLI::callback_t(callback), help)->take_all()->type_name("VALUE");
  return arity == Arity::kList ? option->expected(1, -1)->allow_extra_args() : option;
}

void Declare(CLI::App& app, const CommandEntry& entry) {
  if (entry.command) {
    Flags(app).Value("--config", "FILE", "YAML with more flags, which those given here override",
                     [](const std::string& /*path*/) {});  // PlainArguments has read it.
    return entry.command->Declare(Flags(app));
  }
  app.require_subcommand(0, 1);
  for (const CommandEntry& subcommand : entry.subcommands) {
    Declare(*app.add_subcommand(subcommand.name, subcommand.summary), subcommand);
  }
}

// The innermost command or group that the first arguments name.
struct Choice {
  Choice(const CommandEntry& program, std::span<char* const> arguments) : entry(&program) {
    for (const std::string_view word : arguments) {
      const auto found = std::ranges::find(entry->subcommands, word, &CommandEntry::name);
      if (found == entry->subcommands.end()) break;
      entry = &*found;
      words.emplace_back(word);
    }
  }

  const CommandEntry* entry;
  std::vector<std::string> words;
};

CLI::App& ChosenApp(CLI::App& program, const Choice& choice) {
  CLI::App* app = &program;
  for (const std::string& word : choice.words) app = app->get_subcommand(word);
  return *app;
}

std::vector<std::string> SubcommandNames(const CommandEntry& group) {
  std::vector<std::string> names(group.subcommands.size());
  std::ranges::transform(group.subcommands, names.begin(), &CommandEntry::name);
  return names;
}

// Printing nothing leaves the shell to complete a file's name.
void Complete(const CommandEntry& entry, CLI::App& program, std::span<char* const> words) {
  if (words.empty()) return;
  const std::string_view start = words.back();
  const Choice choice(entry, words.first(words.size() - 1));
  std::vector<std::string> candidates = SubcommandNames(*choice.entry);
  for (const CLI::Option* option : ChosenApp(program, choice).get_options()) {
    if (!start.starts_with('-') || option->get_group().empty() || option->get_group() == kIdleHeading) continue;
    for (const std::string& name : option->get_lnames()) candidates.push_back("--" + name);
  }
  for (const std::string& candidate : candidates) {
    if (candidate.starts_with(start)) fmt::print("{}\n", candidate);
  }
}

// Throws CLI::ParseError.
void Parse(CLI::App& program, const Choice& choice, std::span<char* const> arguments) {
  CLI::App& app = ChosenApp(program, choice);
  if (const std::vector<std::string>& examples = choice.entry->examples; !examples.empty()) {
    app.description(fmt::format("{}\n\nExamples:\n  {}\n", choice.entry->summary, fmt::join(examples, "\n  ")));
  }
  arguments = arguments.subspan(choice.words.size());
  if (!choice.entry->command && !arguments.empty() && arguments.front()[0] != '-') {
    const std::optional<std::string> nearest = NearestWord(arguments.front(), SubcommandNames(*choice.entry));
    throw CLI::ValidationError(fmt::format("'{}' is not a command{}", arguments.front(),
                                           nearest ? fmt::format(". Did you mean {}?", *nearest) : ""));
  }
  std::vector<std::string> words;
  try {
    words = PlainArguments(arguments, ListFlags(app));
  } catch (const Error& error) {
    throw CLI::ValidationError(error.what());
  }
  std::replace(words.begin(), words.end(), kHelpAll, std::string_view("--help"));
  words.insert(words.begin(), choice.words.begin(), choice.words.end());
  std::ranges::reverse(words);  // As the parser wants them.
  program.parse(words);
}

int RefuseCommandLine(const CommandEntry& program, const Choice& choice, std::string_view why) {
  std::string command = program.name;
  for (const std::string& word : choice.words) command += " " + word;
  fmt::print(stderr, "error: {}\nSee `{} --help`.\n", why, command);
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
  const auto read = [&values](const std::vector<std::string>& marked) {
    values.clear();
    for (const std::string& value : marked) values.push_back(value.substr(sizeof(kListItemMark)));
  };
  app_->add_option_function<std::vector<std::string>>(name, read, help)
      ->trigger_on_parse()
      ->type_name(value_name)
      ->group(heading_);
}

void Flags::Switch(const std::string& name, const std::string& help, bool& value) const {
  app_->add_flag(WithNegation(name), value, help)->group(heading_);
}

void Flags::Switch(const std::string& name, const std::string& help, std::optional<bool>& value) const {
  AddAny(*app_, name, Arity::kSwitch, help, [&value](bool on) { value = on; })->group(heading_);
}

void Flags::Disabling(const std::string& name, const std::string& help, bool& value) const {
  AddAny(*app_, name, Arity::kSwitch, help, [&value](bool on) { value = value && !on; })->group(heading_);
}

void Flags::Idle(const std::string& name, Arity arity, const std::string& why) const {
  AddAny(*app_, name, arity, why, [name, why](bool /*on*/) {
    LogInfo("{} has no effect. {}", name, why);
  })->group(kIdleHeading);
}

void Flags::Refuse(const std::string& name, Arity arity, const std::string& why) const {
  AddAny(*app_, name, arity, why, [name, why](bool on) {
    if (on) throw CLI::ValidationError(fmt::format("{} is not supported. {}.", name, why));
  })->group("");
}

void Flags::RefuseUnless(const std::string& name, const std::vector<std::string_view>& accepted,
                         const std::string& why) const {
  Under("").Value(name, "VALUE", why, [accepted, why](const std::string& value) {
    if (std::ranges::count(accepted, value) > 0) return;
    throw Error("{} is not supported, only {}. {}", value, fmt::join(accepted, " or "), why);
  });
}

std::vector<std::string> Flags::GivenElsewhere() const {
  std::vector<std::string> names;
  for (const CLI::Option* option : app_->get_options()) {
    if (option->count() > 0 && option->get_group() != heading_) names.push_back("--" + option->get_lnames().at(0));
  }
  return names;
}

int RunCommandLine(const CommandEntry& program, std::span<char* const> arguments) {
  std::signal(SIGXFSZ, SIG_IGN);  // A write past `ulimit -f` then fails, and is reported as one to a full disk is.
  CLI::App app(program.summary, program.name);
  app.set_version_flag("--version", program.name + " " + VersionAndCommit());
  app.formatter(std::make_shared<HelpFormatter>(std::ranges::count(arguments, kHelpAll) > 0));
  const Choice choice(program, arguments);
  try {
    ReadLogLevel();
    Declare(app, program);
    if (!arguments.empty() && arguments.front() == std::string_view("--complete")) {
      Complete(program, app, arguments.subspan(1));
      return 0;
    }
    Parse(app, choice, arguments);
    if (!choice.entry->command) {
      fmt::print(stderr, "{}", app.help());
      return kBadCommandLine;
    }
    choice.entry->command->Run();
    FlushStandardOutput();
    return 0;
  } catch (const CLI::Success& help_or_version) {
    return app.exit(help_or_version);
  } catch (const CLI::ExtrasError&) {  // Its own message prints all that follows, which may hold a key.
    const std::string first = app.remaining(/*recurse=*/true).front();
    return RefuseCommandLine(program, choice, fmt::format("'{}' was not expected", first));
  } catch (const CLI::ParseError& error) {
    return RefuseCommandLine(program, choice, error.what());
  } catch (const ReportedFailure&) {
    return kFailed;
  } catch (const std::exception& error) {
    ShowStatus("");
    fmt::print(stderr, "error: {}\n", Printable(error.what()));
    return kFailed;
  }
}

}  // namespace winnow
