#include "cli/line_editor.h"

#include <histedit.h>
#include <langinfo.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <clocale>
#include <cstdio>
#include <cstdlib>
#include <cwchar>
#include <cwctype>
#include <deque>
#include <iostream>
#include <utility>

#include "base/error.h"
#include "cli/console.h"
#include "cli/interrupts.h"
#include "cli/keyboard.h"
#include "cli/terminal_mode.h"

namespace pd::cli {
namespace {

// libedit can draw only what fits on the screen.
constexpr std::size_t kMostEditedBytes = 1000;
constexpr int kMostRecalledLines = 20;

// libedit drops what its locale cannot spell, and all our text is UTF-8.
void use_utf8() {
  for (const char* locale : {"", "C.UTF-8", "en_US.UTF-8"}) {
    if (std::setlocale(LC_CTYPE, locale) && std::string_view(nl_langinfo(CODESET)) == "UTF-8")
      return;
  }
}

// What the locale cannot spell becomes NUL.
std::wstring widen(std::string_view bytes) {
  std::wstring wide;
  while (!bytes.empty()) {
    std::mbstate_t state = {};
    wchar_t code = 0;
    const std::size_t used = std::mbrtowc(&code, bytes.data(), bytes.size(), &state);
    const bool spelt = used > 0 && used <= bytes.size();
    wide += spelt ? code : L'\0';
    bytes.remove_prefix(spelt ? used : 1);
  }
  return wide;
}

bool inserts_itself(wchar_t key) { return key == L'\t' || std::iswprint(key) != 0; }

bool can_be_typed(std::string_view text) {
  return text.size() <= kMostEditedBytes && std::ranges::all_of(widen(text), inserts_itself);
}

struct CloseScreen {
  void operator()(std::FILE* screen) const {
    if (screen != stderr) std::fclose(screen);
  }
};
using Screen = std::unique_ptr<std::FILE, CloseScreen>;

// Standard output is left to the answers. Null if standard input is no terminal.
Screen open_screen() {
  if (!::isatty(STDIN_FILENO)) return nullptr;
  if (::isatty(STDERR_FILENO)) return Screen(stderr);
  const char* name = ::ttyname(STDIN_FILENO);
  return Screen(name ? std::fopen(name, "we") : nullptr);
}

}  // namespace

// libedit edits one row of a line at a time, and gets its keys from us. A paste's first and last
// lines are typed into rows; what lies between is only shown, and so keeps every byte.
class LineEditor::Terminal {
 public:
  explicit Terminal(Screen screen) : screen_(std::move(screen)), mode_(::fileno(screen_.get())) {
    EditLine* editor = editor_.get();
    if (!editor || !history_) fail("cannot set up line editing on this terminal");
    history(history_.get(), &event_, H_SETSIZE, 1000);
    el_set(editor, EL_EDITOR, "emacs");
    el_set(editor, EL_EDITMODE, 1);
    el_set(editor, EL_HIST, history, history_.get());
    el_set(editor, EL_CLIENTDATA, this);
    el_set(editor, EL_PROMPT, +[](EditLine* from) { return of(from).prompt_; });
    el_set(editor, EL_GETCFN, +[](EditLine* from, wchar_t* key) { return of(from).give(*key); });
    el_set(editor, EL_BIND, "^I", "ed-insert", nullptr);
    // Both while editing and between lines, bytes must come as they are. In its usual mode the
    // terminal would cut a line at 4,096 bytes, and turn CRLF into two line ends.
    for (const char* when : {"-d", "-x"}) {
      el_set(editor, EL_SETTY, when, "-icanon", "-echo", "-echonl", "-iexten", "-icrnl", "-inlcr",
             nullptr);
    }
    keyboard_.emplace();
  }

  std::optional<Line> read(bool continues) {
    line_ = {};
    TerminalMode::take_resumed();  // the prompt is about to be drawn anyway
    for (;; continues = true) {
      prompt_ = continues ? "... " : "> ";
      int count = 0;
      const char* typed = el_gets(editor_.get(), &count);
      if (!typed || Interrupts::seen()) {
        if (Interrupts::seen()) keys_.clear();
        held_.reset();
        show("\n");
        return std::nullopt;
      }
      std::string_view row = typed;
      if (row.ends_with('\n')) row.remove_suffix(1);
      // Only history puts line ends in a row, and only a paste put them there.
      if (row.find('\n') != std::string_view::npos) line_.starts_pasted = line_.ends_pasted = true;
      line_.text += row;
      if (!held_) break;
      line_.text += *held_;
      const std::string_view rest = std::string_view(*held_).substr(held_->starts_with('\n'));
      show(escape_controls(rest, "\n\t") + (rest.empty() || rest.ends_with('\n') ? "" : "\n"));
      held_.reset();
    }
    const std::string& text = line_.text;
    if (!text.empty() && text.size() <= kMostEditedBytes &&
        std::ranges::count(text, '\n') < kMostRecalledLines) {
      history(history_.get(), &event_, H_ENTER, text.c_str());
    }
    return std::move(line_);
  }

 private:
  struct Key {
    wchar_t code = 0;
    bool pasted = false;
  };

  static Terminal& of(EditLine* editor) {
    void* self = nullptr;
    el_get(editor, EL_CLIENTDATA, &self);
    return *static_cast<Terminal*>(self);
  }

  void show(const std::string& text) {
    std::fputs(text.c_str(), screen_.get());
    std::fflush(screen_.get());
  }

  // As libedit expects: 1 with a key, 0 at the end of input, and -1 when interrupted.
  int give(wchar_t& code) {
    while (keys_.empty()) {
      if (Interrupts::seen()) {
        errno = EINTR;
        return -1;
      }
      follow_screen();
      // What comes just after Ctrl-C waits here for the next line.
      if (!input_) {
        input_ = keyboard_->next_within(std::chrono::milliseconds(50));
      } else if (input_->kind == Keyboard::Input::Kind::kEnd) {
        return 0;
      } else {
        const auto [kind, bytes] = *std::exchange(input_, std::nullopt);
        kind == Keyboard::Input::Kind::kPaste ? paste(bytes) : type(bytes, false);
      }
    }
    const Key key = keys_.front();
    keys_.pop_front();
    if (key.pasted || inserts_itself(key.code)) {
      const LineInfoW* row = el_wline(editor_.get());
      if (line_.text.empty() && row->cursor == row->buffer) line_.starts_pasted = key.pasted;
      line_.ends_pasted = key.pasted;
    }
    code = key.code;
    return 1;
  }

  void type(std::string_view bytes, bool pasted) {
    for (const wchar_t code : widen(bytes)) keys_.push_back({code, pasted});
  }

  void paste(std::string_view text) {
    if (can_be_typed(text)) return type(text, true);
    std::string_view first = text.substr(0, text.find('\n'));
    std::string_view last = text.substr(text.rfind('\n') + 1);
    if (!can_be_typed(first)) first = {};
    if (!can_be_typed(last)) last = {};
    held_ = text.substr(first.size(), text.size() - first.size() - last.size());
    // Ctrl-K and Ctrl-Y carry what was right of the cursor over to the next row.
    type(fmt::format("{}\x0b\n{}\x19", first, last), true);
  }

  void follow_screen() {
    winsize size = {};
    ::ioctl(STDIN_FILENO, TIOCGWINSZ, &size);
    const std::pair<int, int> now = {size.ws_row, size.ws_col};
    if (const auto before = std::exchange(size_, now); before && before != now) {
      el_resize(editor_.get());
    }
    if (TerminalMode::take_resumed()) el_set(editor_.get(), EL_REFRESH);
  }

  Screen screen_;
  TerminalMode mode_;
  std::unique_ptr<History, decltype(&history_end)> history_{history_init(), history_end};
  std::unique_ptr<EditLine, decltype(&el_end)> editor_{
      el_init("pd-engine", stdin, screen_.get(), screen_.get()), el_end};
  HistEvent event_{};
  std::optional<Keyboard> keyboard_;
  std::optional<std::pair<int, int>> size_;

  std::optional<Keyboard::Input> input_;
  std::deque<Key> keys_;
  const char* prompt_ = "";
  Line line_;                        // its finished rows
  std::optional<std::string> held_;  // the middle of a paste, which follows this row
};

LineEditor::LineEditor() {
  Screen screen = open_screen();
  if (!screen) return;
  use_utf8();
  // ncurses otherwise looks only where it was built, which an install leaves behind.
  ::setenv("TERMINFO_DIRS", "/etc/terminfo:/lib/terminfo:/usr/share/terminfo", 0);
  terminal_ = std::make_unique<Terminal>(std::move(screen));
}

LineEditor::~LineEditor() = default;

std::optional<LineEditor::Line> LineEditor::read(bool continues) {
  if (terminal_) return terminal_->read(continues);
  std::string text;
  if (!std::getline(std::cin, text)) return std::nullopt;
  text.erase(text.find_last_not_of('\r') + 1);
  return Line{std::move(text)};
}

}  // namespace pd::cli
