#pragma once

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "text/grammar/protocol.h"

namespace winnow::grammar {

// What each helper is told when it starts.
struct HelperSetup {
  std::filesystem::path program;
  std::string tokens;  // For kAddTokens.
  std::vector<int32_t> eos_tokens;
};

// The process has ended at one of its limits. The message says which.
class LimitReached : public Error {
 public:
  using Error::Error;
};

// It has ended for a reason that is not the grammar's, as when the machine was short of memory.
class HelperLost : public Overloaded {
 public:
  using Overloaded::Overloaded;
};

// A process that runs XGrammar. That library has no way to be stopped, yet takes hours over some grammars of a few
// kilobytes, and gigabytes or all of the stack over others. So the kernel holds it to limits, and only it ends at them.
// For one thread at a time.
class Helper {
 public:
  struct Result {
    Answer answer;
    std::string payload;
  };

  // One in the `background` yields the cores to the engine and to other helpers.
  Helper(std::shared_ptr<const HelperSetup> setup, bool background);
  Helper(const Helper&) = delete;
  Helper& operator=(const Helper&) = delete;
  ~Helper();

  // Starts a process if there is none. Throws Error for a fault in the grammar, or one of the above. Once `is_unwanted`
  // returns true, it ends the process.
  Result Run(Call call, std::string_view payload, const std::function<bool()>& is_unwanted = {});

  // It grows whenever a process ends, with all that it held.
  uint64_t generation() const { return generation_; }

 private:
  void Start();
  Result Exchange(Call call, std::string_view payload, const std::function<bool()>& is_unwanted);
  // Returns the process's status.
  int End();

  std::shared_ptr<const HelperSetup> setup_;
  bool background_;
  pid_t process_ = 0;
  Channel channel_;
  uint64_t generation_ = 0;
};

}  // namespace winnow::grammar
