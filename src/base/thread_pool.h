#pragma once

#include <atomic>
#include <thread>
#include <vector>

namespace pd {

// Runs the tasks of one loop at a time on a fixed set of threads, the caller's among them.
// A loop waits for its tasks, not for every thread, so a thread that the system has put aside
// holds nothing up. Idle threads spin briefly, then sleep.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);  // Throws Error if the system will not start them.
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int size() const { return static_cast<int>(helpers_.size()) + 1; }

  // Calls body(task, thread) for each task in [0, tasks), with thread in [0, size()), and returns
  // when all are done. `body` must not throw. One thread at a time may call this.
  template <class Body>
  void run(int tasks, const Body& body) {
    run(tasks, &body, [](const void* erased, int task, int thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    });
  }

 private:
  using Call = void (*)(const void*, int, int);
  static constexpr int kStop = -1;

  void run(int tasks, const void* body, Call call);
  void work(int thread);
  void help(int thread);
  void stop();

  // The current loop. A thread reads these only while it holds one of the loop's tasks.
  const void* body_ = nullptr;
  Call call_ = nullptr;
  int tasks_ = 0;

  alignas(64) std::atomic<int> unclaimed_ = 0;  // or kStop
  alignas(64) std::atomic<int> unfinished_ = 0;
  std::vector<std::thread> helpers_;
};

}  // namespace pd
