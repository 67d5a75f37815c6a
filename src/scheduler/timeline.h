#pragma once

#include <cstddef>
#include <mutex>
#include <string>
#include <vector>

#include "base/system.h"
#include "base/types.h"

namespace pd {

struct Interval {
  Clock::time_point begin;
  Clock::time_point end;
};

// One step of a request on a device, or one slab of its KV on the way to that device.
struct Span {
  std::string device;
  Range tokens;
  Range layers;
  Interval time;
  std::size_t kv_bytes = 0;  // 0 for a step
  double import_ms = 0;      // of a slab's time; it queued for the rest
};

// Collects a request's spans from any thread.
class Timeline {
 public:
  void add(Span span) {
    const std::lock_guard lock(mutex_);
    spans_.push_back(std::move(span));
  }

  double import_ms(const std::string& device) {
    const std::lock_guard lock(mutex_);
    double sum = 0;
    for (const Span& span : spans_) sum += span.device == device ? span.import_ms : 0;
    return sum;
  }

  std::vector<Span> take() {
    const std::lock_guard lock(mutex_);
    return std::move(spans_);
  }

 private:
  std::mutex mutex_;
  std::vector<Span> spans_;
};

}  // namespace pd
