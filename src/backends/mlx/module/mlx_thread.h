#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <vector>

#include "backends/mlx/module/arrays.h"
#include "base/channel.h"

namespace pd::mlx {

// The one thread that makes, evaluates and frees MLX's arrays, for every runner in the process.
// MLX ties a stream to the thread that made it, and never ends a stream's own worker.
class MlxThread {
 public:
  using Task = std::function<void()>;
  using Ticket = std::uint64_t;  // counts the calls of when_done, from 1

  static MlxThread& instance();

  // From any other thread. Tasks run in order, and a posted one must not throw.
  void post(Task task) { tasks_.push(std::move(task)); }
  // Waits for the task, and gives its result or throws its exception.
  template <class Function>
  auto call(Function function) {
    auto task = std::make_shared<std::packaged_task<decltype(function())()>>(std::move(function));
    auto result = task->get_future();
    post([task] { (*task)(); });
    return result.get();
  }

  // The rest is for tasks to call.

  // Runs `then`, which must not throw, once the queued `arrays` are computed or have failed, and
  // after whatever was given here earlier.
  Ticket when_done(std::vector<mx::array> arrays, Task then);
  // Runs what is due, without waiting.
  void poll();
  void wait_for(Ticket ticket);
  void wait_for_all() { wait_for(finished_ + waiting_.size()); }

 private:
  struct Waiting {
    std::vector<mx::array> arrays;
    Task then;
  };

  MlxThread();
  [[noreturn]] void serve();

  Channel<Task> tasks_;
  std::deque<Waiting> waiting_;
  Ticket finished_ = 0;
};

}  // namespace pd::mlx
