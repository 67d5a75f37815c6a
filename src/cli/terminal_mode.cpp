#include "cli/terminal_mode.h"

#include <termios.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <string_view>

#include "base/system.h"

namespace pd::cli {
namespace {

constexpr std::array kSignals = {SIGHUP,  SIGINT,  SIGQUIT, SIGABRT,
                                 SIGSEGV, SIGPIPE, SIGTERM, SIGTSTP};

// A signal handler can reach nothing but static storage.
struct {
  int screen = -1;
  bool has_brackets = false;
  termios settings = {};
  std::array<struct sigaction, NSIG> actions = {};  // by signal
  std::atomic<bool> resumed = false;
} found;

void set_brackets(bool on) {
  const std::string_view code = on ? "\x1b[?2004h" : "\x1b[?2004l";
  if (!found.has_brackets) return;
  [[maybe_unused]] const auto written = ::write(found.screen, code.data(), code.size());
}

// From the background, the terminal is the shell's, and to touch it would stop us.
void restore_terminal() {
  if (const pid_t owner = ::tcgetpgrp(STDIN_FILENO); owner > 0 && owner != ::getpgrp()) return;
  ::tcsetattr(STDIN_FILENO, TCSANOW, &found.settings);
  set_brackets(false);
}

// Lets the signal do what it would have done. If the program is still there, it goes on as before.
void pass_signal_on(int signal) {
  const int saved_errno = errno;
  termios ours = {};
  ::tcgetattr(STDIN_FILENO, &ours);
  restore_terminal();
  struct sigaction handler = {};
  ::sigaction(signal, &found.actions[signal], &handler);
  ::raise(signal);
  ::sigaction(signal, &handler, nullptr);
  ::tcsetattr(STDIN_FILENO, TCSANOW, &ours);
  set_brackets(true);
  found.resumed = true;
  errno = saved_errno;
}

}  // namespace

TerminalMode::TerminalMode(int screen) {
  found.screen = screen;
  found.has_brackets = environment("TERM") != "dumb";
  ::tcgetattr(STDIN_FILENO, &found.settings);
  struct sigaction action = {};
  action.sa_handler = pass_signal_on;
  action.sa_flags = SA_NODEFER | SA_RESTART;
  for (const int signal : kSignals) {
    ::sigaction(signal, nullptr, &found.actions[signal]);
    if (found.actions[signal].sa_handler != SIG_IGN) ::sigaction(signal, &action, nullptr);
  }
  set_brackets(true);
}

TerminalMode::~TerminalMode() {
  restore_terminal();
  for (const int signal : kSignals) ::sigaction(signal, &found.actions[signal], nullptr);
}

bool TerminalMode::take_resumed() { return found.resumed.exchange(false); }

}  // namespace pd::cli
