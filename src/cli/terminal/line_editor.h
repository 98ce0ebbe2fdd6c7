#pragma once

#include <histedit.h>

#include <memory>
#include <optional>
#include <string>

namespace winnow {

// Reads turns from the terminal on standard input, with libedit's editing and a history that lasts as long as it does.
// A paste joins the turn with all its lines, and Ctrl-C drops the turn. What is typed or pasted between two turns is
// not shown until the second.
class LineEditor {
 public:
  LineEditor();
  LineEditor(const LineEditor&) = delete;
  LineEditor& operator=(const LineEditor&) = delete;
  ~LineEditor();

  // Nothing at the end of the input.
  std::optional<std::string> Read();

 private:
  std::unique_ptr<History, void (*)(History*)> history_;
  std::unique_ptr<EditLine, void (*)(EditLine*)> editor_;
};

}  // namespace winnow
