#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace pd::cli {

// Spells control characters out, as in \x1b, but for those `allowed`.
std::string escape_controls(std::string_view text, std::string_view allowed);

// Results go to standard output and everything else to standard error. Control characters from a
// model or a file never reach a terminal as they are. Any thread may call it.
class Console {
 public:
  Console();
  ~Console();

  // From now on, whatever else in the process prints to standard output goes to standard error.
  void reserve_output();
  // Throws Error if standard output cannot be written.
  void print(std::string_view text);
  // Ends the line that print left open, if there is one.
  void end_line();

  // One line each.
  void info(std::string_view line);
  void warn(std::string_view line);
  void error(std::string_view line);

  // A line when `task` changes, and on a terminal a bar for its bytes.
  void show_progress(std::string_view task, std::uint64_t done, std::uint64_t total);
  // A line that, on a terminal, the next output wipes.
  void show_status(std::string_view line);
  // Whether the user types yes.
  bool confirm(std::string_view question);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace pd::cli
