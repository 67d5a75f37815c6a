#pragma once

#include <string>

#include "base/system.h"
#include "engine/generation.h"
#include "server/options.h"

namespace pd::server {

// A request's line in the log, which is written when this is destroyed. Nothing that a client sent
// may go in but its route, since an error's message can quote a prompt. For one thread at a time.
class LogEntry {
 public:
  using Log = decltype(ServerOptions::log);

  // `log` must outlive this.
  LogEntry(const Log& log, std::string_view method, std::string_view path);
  ~LogEntry();
  LogEntry(const LogEntry&) = delete;
  LogEntry& operator=(const LogEntry&) = delete;

  void set_status(int status) { status_ = status; }
  // For polls, which are logged only if they fail.
  void set_routine() { routine_ = true; }

  void add(std::string_view detail);
  // Who read the prompt, and when the first token came.
  void add_prefill(const Answer& answer);
  // Each gets a line of its own.
  void add_fallbacks(const Outcome& outcome);

 private:
  const Log& log_;
  std::string route_;
  Clock::time_point start_ = Clock::now();
  int status_ = 0;
  bool routine_ = false;
  std::string details_;
};

}  // namespace pd::server
