#pragma once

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
  // Both must outlive the reader.
  static std::unique_ptr<CallReader> For(const CallFormat& format, const Tools& tools);
  virtual ~CallReader() = default;

  // Reads the next piece, which it returns.
  virtual TagScanner::Piece Read(TagScanner& scanner) = 0;
  // The model has ended its reply. This closes the call if it lacks nothing but its closing tag.
  virtual void CloseIfWhole() = 0;

  bool closed() const { return closed_; }
  const std::string& name() const { return name_; }  // Empty until it is whole.
  std::string TakeArguments() { return std::exchange(arguments_, {}); }

 protected:
  bool closed_ = false;
  std::string name_;
  std::string arguments_;
};

}  // namespace winnow
