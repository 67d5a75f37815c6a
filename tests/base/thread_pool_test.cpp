#include "base/thread_pool.h"

#include <gtest/gtest.h>

#include <chrono>

namespace pd {
namespace {

TEST(ThreadPool, RunsEachTaskOnceEvenWhenOversubscribed) {
  for (const int threads : {1, 2, 9}) {
    ThreadPool pool(threads);
    for (int round = 0; round < 500; ++round) {
      if (round % 100 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(3));
      std::vector<int> runs(round % 40);
      pool.run(static_cast<int>(runs.size()),
               [&](int task, int thread) { runs[task] += thread < threads; });
      ASSERT_EQ(runs, std::vector<int>(runs.size(), 1));
    }
  }
}

}  // namespace
}  // namespace pd
