#pragma once

#include <algorithm>
#include <mutex>
#include <utility>

#include "engine/options.h"

namespace pd::cli {

// Adds up what `ane` and `ane-sim` report from their threads. It must outlive every engine that is
// made from the options.
class CoreMlMeter {
 public:
  explicit CoreMlMeter(EngineOptions& options) {
    options.core_ml.reports.step = [this](const PrefillStatistics& step) {
      const std::lock_guard lock(mutex_);
      total_.calls += step.calls;
      total_.tokens += step.tokens;
      total_.padded_tokens += step.padded_tokens;
      total_.call_ms += step.call_ms;
      total_.largest_activation = std::max(total_.largest_activation, step.largest_activation);
    };
  }

  // The sum since the last call.
  PrefillStatistics take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(total_, {});
  }

 private:
  std::mutex mutex_;
  PrefillStatistics total_;
};

}  // namespace pd::cli
