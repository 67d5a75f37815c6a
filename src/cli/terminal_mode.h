#pragma once

namespace pd::cli {

// While it lives, the terminal puts brackets around pastes, and standard input's settings may be
// changed. Both are undone when it ends, when a signal ends the program, and for as long as Ctrl-Z
// stops it. Only one may live at a time.
class TerminalMode {
 public:
  explicit TerminalMode(int screen);  // a descriptor that writes to the terminal
  ~TerminalMode();
  TerminalMode(const TerminalMode&) = delete;
  TerminalMode& operator=(const TerminalMode&) = delete;

  // Whether the program has been stopped and continued since the last call.
  static bool take_resumed();
};

}  // namespace pd::cli
