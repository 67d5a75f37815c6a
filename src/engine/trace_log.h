#pragma once

#include <cstddef>
#include <filesystem>
#include <mutex>
#include <vector>

#include "engine/options.h"
#include "scheduler/timeline.h"

namespace pd {

// Writes what the devices did in Chrome's trace format, which Perfetto opens: a lane for each
// device, and one for the KV on its way to each. Any thread may call it.
class TraceLog {
 public:
  static constexpr std::size_t kMaxSpans = 200'000;  // later ones are left out, with a warning

  TraceLog(std::filesystem::path file, Warn warn);  // Throws as check_trace_file does.
  ~TraceLog();                                      // Writes it.

  void add(const std::vector<Span>& request);

 private:
  void write();

  std::filesystem::path file_;
  Warn warn_;
  Clock::time_point start_ = Clock::now();
  std::mutex mutex_;
  std::vector<std::pair<int, Span>> spans_;  // each with its request's number
  int requests_ = 0;
  bool full_ = false;
};

}  // namespace pd
