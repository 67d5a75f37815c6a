#pragma once

#include <chrono>
#include <memory>
#include <optional>

namespace pd::remote {

// Moves any number of libcurl's transfers on. While they are quiet, a turn costs one poll() for
// all. It and its transfers are for one thread at a time.
class Network {
 public:
  Network();  // Throws Error.
  ~Network();

  // Does what can be done, after waiting up to `patience` for any of them.
  void advance(std::chrono::milliseconds patience);

  // For Call. `easy` is a CURL*, and its result a CURLcode, once it has ended.
  void add(void* easy);
  void remove(void* easy);
  std::optional<int> result(void* easy) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace pd::remote
