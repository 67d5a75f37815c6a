#pragma once

#include <atomic>
#include <chrono>
#include <optional>
#include <string>
#include <thread>

#include "base/channel.h"

namespace pd::cli {

// Tells what is typed at the terminal from what is pasted: by the terminal's brackets, or else by
// several lines coming at once. Its thread reads all the time, so that the pauses are still known
// of what came during an answer, and so that a long paste does not hold Ctrl-C up.
//
// Standard input must be a terminal that hands bytes over as they come.
class Keyboard {
 public:
  struct Input {
    enum class Kind { kKeys, kPaste, kEnd };

    Kind kind = Kind::kEnd;
    std::string bytes;  // every line end is LF; keys are valid UTF-8
  };

  Keyboard();
  ~Keyboard();
  Keyboard(const Keyboard&) = delete;
  Keyboard& operator=(const Keyboard&) = delete;

  // Nothing comes after kEnd.
  std::optional<Input> next_within(std::chrono::milliseconds patience) {
    return inputs_.pop_within(patience);
  }

 private:
  void listen();
  bool read_within(std::chrono::milliseconds patience);
  void take_burst();
  void take_bracketed();
  void sort_out(std::string_view burst);
  void deliver(Input::Kind kind, std::string_view bytes);

  Channel<Input> inputs_;
  std::atomic<bool> ended_ = false;
  std::string unsorted_;  // only the thread touches it
  std::thread thread_;
};

}  // namespace pd::cli
