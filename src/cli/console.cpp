#include "cli/console.h"

#include <fcntl.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <indicators/progress_bar.hpp>
#include <iostream>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "base/error.h"
#include "base/system.h"
#include "base/utf8.h"

namespace pd::cli {

std::string escape_controls(std::string_view text, std::string_view allowed) {
  std::string safe;
  for (const char c : text) {
    const bool control = static_cast<unsigned char>(c) < 0x20 || c == 0x7F;
    if (control && allowed.find(c) == std::string_view::npos) {
      safe += fmt::format("\\x{:02x}", c);
    } else {
      safe += c;
    }
  }
  return safe;
}

struct Console::State {
  std::recursive_mutex mutex;
  spdlog::logger log{"", std::make_shared<spdlog::sinks::stderr_color_sink_st>()};
  std::FILE* output = stdout;
  bool output_is_terminal = ::isatty(STDOUT_FILENO) != 0;
  bool line_is_open = false;

  std::string task;
  std::optional<indicators::ProgressBar> bar;
  int percent = -1;
  bool shows_status = false;

  void wipe_status() {
    if (std::exchange(shows_status, false)) std::fputs("\r\x1b[K", stderr);
  }

  void close_bar() {
    if (bar && !bar->is_completed()) bar->mark_as_completed();
    bar.reset();
  }

  void write(spdlog::level::level_enum level, std::string_view line) {
    const std::lock_guard lock(mutex);
    close_bar();
    wipe_status();
    log.set_pattern(level == spdlog::level::info ? "%v" : "%^%l:%$ %v");
    log.log(level, escape_controls(line, ""));
  }
};

Console::Console() : state_(std::make_unique<State>()) {}
Console::~Console() = default;

void Console::reserve_output() {
  if (std::FILE* own = ::fdopen(::fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 3), "w")) {
    state_->output = own;
    ::dup2(STDERR_FILENO, STDOUT_FILENO);
  }
}

void Console::print(std::string_view text) {
  if (text.empty()) return;
  const std::lock_guard lock(state_->mutex);
  state_->wipe_status();
  const std::string shown =
      state_->output_is_terminal ? escape_controls(text, "\n\t") : std::string(text);
  if (std::fwrite(shown.data(), 1, shown.size(), state_->output) != shown.size() ||
      std::fflush(state_->output) != 0) {
    state_->line_is_open = false;
    fail("cannot write to standard output: {}", std::strerror(errno));
  }
  state_->line_is_open = text.back() != '\n';
}

void Console::end_line() {
  const std::lock_guard lock(state_->mutex);
  if (state_->line_is_open) print("\n");
}

void Console::info(std::string_view line) { state_->write(spdlog::level::info, line); }
void Console::warn(std::string_view line) { state_->write(spdlog::level::warn, line); }

void Console::error(std::string_view line) {
  const std::lock_guard lock(state_->mutex);
  if (state_->line_is_open && state_->output_is_terminal) std::fputc('\n', stderr);
  state_->line_is_open = false;
  state_->write(spdlog::level::err, line);
}

void Console::show_status(std::string_view line) {
  const std::lock_guard lock(state_->mutex);
  if (!::isatty(STDERR_FILENO)) return info(line);
  state_->wipe_status();
  std::fputs(escape_controls(line, "").c_str(), stderr);
  state_->shows_status = true;
}

bool Console::confirm(std::string_view question) {
  std::cerr << escape_controls(question, "") << " [y/N] " << std::flush;
  std::string answer;
  std::getline(std::cin, answer);
  if (!::isatty(STDIN_FILENO) || !std::cin) std::cerr << '\n';
  answer = lower_case(answer.substr(0, answer.find('\r')));
  return answer == "y" || answer == "yes";
}

void Console::show_progress(std::string_view task, std::uint64_t done, std::uint64_t total) {
  namespace option = indicators::option;
  State& state = *state_;
  const std::lock_guard lock(state_->mutex);
  if (state.task != task) {
    state.task = task;
    state.percent = -1;
    info(fmt::format("{} ({})", task, format_bytes(total)));
    if (::isatty(STDERR_FILENO) && total >= 1 << 20) {
      state.bar.emplace(option::BarWidth{40}, option::ShowPercentage{true},
                        option::ShowElapsedTime{true}, option::ShowRemainingTime{true},
                        option::Stream{std::cerr});
    }
  }
  const int percent = total > 0 ? static_cast<int>(100 * done / total) : 0;
  if (!state.bar || percent == state.percent) return;
  state.percent = percent;
  state.bar->set_progress(percent);
  if (percent == 100) state.close_bar();
}

}  // namespace pd::cli
