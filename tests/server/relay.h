#pragma once

#include <atomic>
#include <cstddef>
#include <future>
#include <mutex>
#include <optional>
#include <vector>

namespace pd::test {

// Passes connections on from a free port of 127.0.0.1 to another port there, and spoils them.
class Relay {
 public:
  struct Fault {
    enum class Kind { kReset, kStall, kTruncate, kFlip } kind;
    std::size_t at;  // a byte of the response
  };

  explicit Relay(int target);
  ~Relay();

  int port() const { return port_; }
  int connections() const { return connections_; }
  // Of the last response to a pull of some tokens that ended well.
  std::size_t response_bytes() const { return response_bytes_; }
  int faults_done() const { return faults_done_; }

  // For the next such pull.
  void plan(Fault fault);

 private:
  void pass_on(int client);

  int target_;
  int listener_;
  int port_ = 0;
  std::atomic<bool> stopping_ = false;
  std::atomic<int> connections_ = 0;
  std::atomic<int> faults_done_ = 0;
  std::atomic<std::size_t> response_bytes_ = 0;
  std::mutex mutex_;
  std::optional<Fault> planned_;
  std::future<void> acceptor_;
};

}  // namespace pd::test
