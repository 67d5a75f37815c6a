#pragma once

#include <chrono>
#include <filesystem>
#include <string>
#include <vector>

// Finding and running another program of ours.
namespace pd::ane {

struct Ending {
  bool timed_out = false;  // and so it was killed
  int signal = 0;          // that ended it, or 0
  int status = 0;          // its exit status otherwise
};

// Runs `command`, whose first word is a path, with no input and with all its output in `log`.
// Throws Error if it cannot be started.
Ending run_program(std::vector<std::string> command, const std::filesystem::path& log,
                   std::chrono::milliseconds deadline);

}  // namespace pd::ane
