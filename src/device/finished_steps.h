#pragma once

#include <deque>
#include <vector>

#include "base/error.h"
#include "device/runner.h"

namespace pd {

// The results that await collect, in a runner whose steps are done when submit returns.
class FinishedSteps {
 public:
  void push(std::vector<ItemResult> results) { steps_.push_back(std::move(results)); }

  std::vector<ItemResult> pop() {
    if (steps_.empty()) fail("there is no step to collect");
    std::vector<ItemResult> results = std::move(steps_.front());
    steps_.pop_front();
    return results;
  }

 private:
  std::deque<std::vector<ItemResult>> steps_;
};

}  // namespace pd
