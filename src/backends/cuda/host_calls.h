#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <thread>
#include <vector>

#include "backends/cuda/kernels/mailbox.h"
#include "backends/cuda/resources.h"

namespace pd::cuda {

// A Mailbox, and the thread that answers it. That makes no call to the driver, so nothing that
// waits for the card can keep it from answering.
class HostCalls {
 public:
  struct Call {
    int inputs = 0;  // all for one row
    int choices = 0;
    int results = 0;
    std::function<void(const Mailbox&, int rows)> answer;
  };

  HostCalls(std::vector<Call> calls, int most_rows);  // Throws Error.
  ~HostCalls();
  HostCalls(const HostCalls&) = delete;
  HostCalls& operator=(const HostCalls&) = delete;

  const Mailbox& mailbox() const { return mailbox_; }

  // Answers what `enqueue` puts on `stream`, and returns once that is done. Throws what either
  // does.
  void serve(cudaStream_t stream, const std::function<void()>& enqueue);

 private:
  enum class State { kIdle, kServing, kStopped };

  void set(State state);
  void listen();

  std::vector<Call> calls_;
  Pinned pinned_;
  DeviceArray<unsigned> counts_ = device_zeros<unsigned>(2);
  Mailbox mailbox_;
  std::atomic<State> state_ = State::kIdle;
  std::exception_ptr fault_;  // written before an answer
  std::thread thread_;
};

}  // namespace pd::cuda
