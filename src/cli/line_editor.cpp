#include "cli/line_editor.h"

#include <histedit.h>
#include <langinfo.h>
#include <unistd.h>

#include <cerrno>
#include <clocale>
#include <cstdio>
#include <cstdlib>
#include <iostream>

#include "base/error.h"

namespace pd::cli {
namespace {

const char* prompt(EditLine* /*editor*/) { return "> "; }

// libedit drops what its locale cannot spell, and all our text is UTF-8.
void use_utf8() {
  for (const char* locale : {"", "C.UTF-8", "en_US.UTF-8"}) {
    if (std::setlocale(LC_CTYPE, locale) && std::string_view(nl_langinfo(CODESET)) == "UTF-8")
      return;
  }
}

}  // namespace

struct LineEditor::Terminal {
  std::unique_ptr<History, decltype(&history_end)> lines{history_init(), history_end};
  // It draws on standard error, which leaves standard output to the answers.
  std::unique_ptr<EditLine, decltype(&el_end)> editor{el_init("pd-engine", stdin, stderr, stderr),
                                                      el_end};
  HistEvent event{};
};

LineEditor::LineEditor() {
  if (!::isatty(STDIN_FILENO) || !::isatty(STDERR_FILENO)) return;
  use_utf8();
  // ncurses otherwise looks only where it was built, which an install leaves behind.
  ::setenv("TERMINFO_DIRS", "/etc/terminfo:/lib/terminfo:/usr/share/terminfo", 0);
  terminal_ = std::make_unique<Terminal>();
  EditLine* editor = terminal_->editor.get();
  if (!editor || !terminal_->lines) fail("cannot set up line editing on this terminal");
  history(terminal_->lines.get(), &terminal_->event, H_SETSIZE, 1000);
  el_set(editor, EL_EDITOR, "emacs");
  el_set(editor, EL_SIGNAL, 1);
  el_set(editor, EL_PROMPT, prompt);
  el_set(editor, EL_HIST, history, terminal_->lines.get());
}

LineEditor::~LineEditor() = default;

std::optional<std::string> LineEditor::read() {
  std::string line;
  if (terminal_) {
    int count = 0;
    const char* typed = el_gets(terminal_->editor.get(), &count);
    if (!typed) {
      const bool signalled = count < 0 && errno == EINTR;
      std::fputc('\n', stderr);
      return signalled ? std::optional(line) : std::nullopt;
    }
    line = typed;
  } else if (!std::getline(std::cin, line)) {
    return std::nullopt;
  }
  line.erase(line.find_last_not_of("\r\n") + 1);
  if (terminal_ && !line.empty())
    history(terminal_->lines.get(), &terminal_->event, H_ENTER, line.c_str());
  return line;
}

}  // namespace pd::cli
