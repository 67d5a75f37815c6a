#pragma once

#include <atomic>
#include <functional>
#include <thread>
#include <vector>

#include "base/channel.h"

namespace pd {

// Runs each task at once, on an idle thread or else a new one, so a slow task delays no other. One
// thread calls it. Tasks must not throw.
class Background {
 public:
  Background() = default;
  Background(const Background&) = delete;
  Background& operator=(const Background&) = delete;
  ~Background() {  // Waits for the tasks.
    for (std::size_t i = 0; i < threads_.size(); ++i) tasks_.push(nullptr);
    for (std::thread& thread : threads_) thread.join();
  }

  // Throws std::system_error if no thread can be had.
  void run(std::function<void()> task) {
    if (idle_ == 0) {
      threads_.emplace_back([this] {
        for (; const std::function<void()> next = tasks_.pop(); ++idle_) next();
      });
      ++idle_;
    }
    --idle_;
    tasks_.push(std::move(task));
  }

 private:
  Channel<std::function<void()>> tasks_;  // an empty function stops a thread
  std::atomic<int> idle_ = 0;
  std::vector<std::thread> threads_;
};

}  // namespace pd
