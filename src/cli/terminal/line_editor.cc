#include "cli/terminal/line_editor.h"

#include <termios.h>
#include <unistd.h>

#include <clocale>
#include <cstdio>
#include <regex>
#include <string_view>

#include "base/error.h"

namespace winnow {
namespace {

constexpr int kRememberedTurns = 1000;

// The terminal must be read as UTF-8, which is what the model gets.
EditLine* OpenEditor() {
  std::setlocale(LC_CTYPE, "C.UTF-8");  // NOLINT(concurrency-mt-unsafe): no other thread is at work.
  return el_init("winnow", stdin, isatty(STDOUT_FILENO) != 0 ? stdout : stderr, stderr);
}

const char* TurnPrompt(EditLine* /*editor*/) { return "> "; }

// Asks the terminal to put marks around a paste.
void BracketPastes(bool on) {
  std::fputs(on ? "\x1B[?2004h" : "\x1B[?2004l", isatty(STDOUT_FILENO) != 0 ? stdout : stderr);
}

unsigned char InsertPaste(EditLine* editor, int /*key*/) {
  constexpr std::wstring_view kEnd = L"\x1B[201~";
  std::wstring text;
  for (wchar_t letter = 0; !text.ends_with(kEnd); text += letter) {
    if (el_wgetc(editor, &letter) != 1) return CC_EOF;
  }
  text.resize(text.size() - kEnd.size());
  text = std::regex_replace(text, std::wregex(L"\r\n?"), L"\n");
  // Each call makes room for only so much more.
  constexpr size_t kPart = 256;
  for (size_t at = 0; at < text.size(); at += kPart) el_winsertstr(editor, text.substr(at, kPart).c_str());
  return CC_REFRESH;
}

unsigned char DropTurn(EditLine* editor, int /*key*/) {
  const LineInfoW* const line = el_wline(editor);
  const auto length = static_cast<int>(line->lastchar - line->buffer);
  el_cursor(editor, length);
  el_deletestr(editor, length);
  return CC_REFRESH;
}

}  // namespace

LineEditor::LineEditor() : history_(history_init(), history_end), editor_(OpenEditor(), el_end) {
  if (!history_ || !editor_) throw Error("libedit failed to start");
  HistEvent event{};
  history(history_.get(), &event, H_SETSIZE, kRememberedTurns);
  EditLine* const editor = editor_.get();
  el_set(editor, EL_EDITOR, "emacs");
  el_set(editor, EL_SIGNAL, 1);
  el_set(editor, EL_PROMPT, TurnPrompt);
  el_set(editor, EL_HIST, history, history_.get());
  // el_set would leak its wide copies of these strings.
  el_wset(editor, EL_ADDFN, L"insert-paste", L"Insert a bracketed paste", InsertPaste);
  el_wset(editor, EL_ADDFN, L"drop-turn", L"Drop what has been typed", DropTurn);
  el_set(editor, EL_BIND, "\\e[200~", "insert-paste", nullptr);
  el_set(editor, EL_SETTY, "-d", "-intr", "-icrnl", "-inlcr", nullptr);  // Ctrl-C and line ends then come as they are.
  el_set(editor, EL_SETTY, "-x", "-echo", "-icanon", "-icrnl", "-inlcr", nullptr);  // Between turns.
  el_set(editor, EL_BIND, "^C", "drop-turn", nullptr);
  el_set(editor, EL_BIND, "^R", "em-inc-search-prev", nullptr);
  el_source(editor, nullptr);       // The user's .editrc, if there is one.
  tcflush(STDIN_FILENO, TCIFLUSH);  // An earlier paste has no marks, so each of its lines would be a turn.
}

LineEditor::~LineEditor() { BracketPastes(false); }

std::optional<std::string> LineEditor::Read() {
  int count = 0;
  BracketPastes(true);
  const char* const line = el_gets(editor_.get(), &count);
  std::fflush(stdout);
  if (line == nullptr) {
    std::fputc('\n', stderr);
    return std::nullopt;
  }
  std::string turn = line;
  turn.erase(turn.find_last_not_of('\n') + 1);
  HistEvent event{};
  if (!turn.empty()) history(history_.get(), &event, H_ENTER, turn.c_str());
  return turn;
}

}  // namespace winnow
