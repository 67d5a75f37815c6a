#include "base/thread_pool.h"

#include <system_error>

#include "base/error.h"
#include "base/system.h"

namespace pd {
namespace {

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Whether `ready` came true within the longest pause that is usual between two loops.
template <class Ready>
bool spin_until(const Ready& ready) {
  const auto deadline = Clock::now() + std::chrono::milliseconds(1);
  do {
    for (int i = 0; i < 128; ++i) {
      if (ready()) return true;
      relax();
    }
    std::this_thread::yield();
  } while (Clock::now() < deadline);
  return false;
}

}  // namespace

ThreadPool::ThreadPool(int threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      helpers_.emplace_back([this, thread] { help(thread); });
    }
  } catch (const std::system_error& error) {
    stop();
    fail("cannot start {} threads: {}; lower --threads", threads, error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  unclaimed_ = kStop;
  unclaimed_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::run(int tasks, const void* body, Call call) {
  if (tasks <= 1 || helpers_.empty()) {
    for (int task = 0; task < tasks; ++task) call(body, task, 0);
    return;
  }
  body_ = body;
  call_ = call;
  tasks_ = tasks;
  unfinished_ = tasks;
  unclaimed_ = tasks;
  unclaimed_.notify_all();
  work(0);
  if (spin_until([&] { return unfinished_ == 0; })) return;
  for (int left = unfinished_; left != 0; left = unfinished_) unfinished_.wait(left);
}

void ThreadPool::work(int thread) {
  for (int left = unclaimed_; left > 0;) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    call_(body_, tasks_ - left, thread);
    if (--unfinished_ == 0) unfinished_.notify_one();
    left = unclaimed_;
  }
}

void ThreadPool::help(int thread) {
  while (unclaimed_ != kStop) {
    work(thread);
    if (!spin_until([&] { return unclaimed_ != 0; })) unclaimed_.wait(0);
  }
}

}  // namespace pd
