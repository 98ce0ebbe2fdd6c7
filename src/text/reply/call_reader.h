#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "text/reply/tag_scanner.h"
#include "text/reply/tools.h"

namespace winnow {

// How a family of models writes a tool call.
struct CallFormat {
  std::string_view open;
  std::string_view close;
  // Around each argument, after the tool's name. Without them, a call is {"name": ..., "arguments": {...}}.
  std::string_view key_open;
  std::string_view key_close;
  std::string_view value_open;
  std::string_view value_close;
  // Around a run of calls. Models sometimes leave them out.
  std::string_view block_open;
  std::string_view block_close;

  bool operator==(const CallFormat&) const = default;
  // Whether `text` is one of the tags, or part of one.
  bool HasInTag(std::string_view text) const;
};

inline constexpr CallFormat kJsonCalls = {"<tool_call>", "</tool_call>"};
inline constexpr CallFormat kGlmCalls = {"<tool_call>", "</tool_call>", "<arg_key>",
                                         "</arg_key>",  "<arg_value>",  "</arg_value>"};
inline constexpr CallFormat kDsmlCalls = {
    .open = "<｜DSML｜invoke name=\"",
    .close = "</｜DSML｜invoke>",
    .key_open = "<｜DSML｜parameter name=\"",
    .key_close = "\"",
    .value_open = ">",  // After the attribute string="true" or string="false".
    .value_close = "</｜DSML｜parameter>",
    .block_open = "<｜DSML｜function_calls>",
    .block_close = "</｜DSML｜function_calls>",
};

// Reads one call, from just after its opening tag, into a name and arguments in JSON.
class CallReader {
 public:
  enum class Status : uint8_t {
    kOpen,
    kWhole,
    kBroken,  // It has a name, but its arguments cannot be made out. They are left as invalid JSON, so that nobody runs
              // it.
    kText,    // It was no call, and all that was read has been put back.
  };

  // Both must outlive the reader. Where a grammar keeps calls `well_formed`, nothing in them is taken for damage.
  static std::unique_ptr<CallReader> For(const CallFormat& format, const Tools& tools, bool well_formed);
  virtual ~CallReader() = default;

  // Reads until the call ends or the scanner runs dry. It stays open at the end of the reply only if that was cut.
  virtual void Read(TagScanner& scanner) = 0;

  Status status() const { return status_; }
  const std::string& name() const { return name_; }  // Empty until it is whole.
  std::string TakeArguments() { return std::exchange(arguments_, {}); }

 protected:
  Status status_ = Status::kOpen;
  std::string name_;
  std::string arguments_;
};

std::unique_ptr<CallReader> MakeTaggedCallReader(const CallFormat& format, const Tools& tools, bool well_formed);
std::unique_ptr<CallReader> MakeJsonCallReader(const CallFormat& format, const Tools& tools);

}  // namespace winnow
