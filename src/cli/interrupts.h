#pragma once

#include <atomic>
#include <csignal>

namespace pd::cli {

// While it lives, the signal is counted instead of ending the program. All that live at one time
// share the count, which each new one clears.
class Interrupts {
 public:
  explicit Interrupts(int signal = SIGINT) : signal_(signal) {
    counter() = 0;
    struct sigaction action = {};
    action.sa_handler = [](int) { ++counter(); };
    ::sigaction(signal_, &action, &previous_);
  }
  ~Interrupts() { ::sigaction(signal_, &previous_, nullptr); }
  Interrupts(const Interrupts&) = delete;
  Interrupts& operator=(const Interrupts&) = delete;

  static int count() { return counter(); }
  static bool seen() { return count() > 0; }

 private:
  // A signal handler can reach nothing but static storage.
  static std::atomic<int>& counter() {
    static constinit std::atomic<int> value = 0;
    return value;
  }

  int signal_;
  struct sigaction previous_ = {};
};

}  // namespace pd::cli
