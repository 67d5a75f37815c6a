#include "server/request_log.h"

#include <algorithm>

#include "engine/reply_json.h"

namespace pd::server {
namespace {

// A path has been decoded, so it may hold line ends and anything else.
std::string printable(std::string_view path) {
  constexpr std::size_t kMaxBytes = 100;
  const auto is_plain = [](char c) { return c > ' ' && c < 0x7F; };
  path = path.substr(0, kMaxBytes);
  return std::ranges::all_of(path, is_plain) ? std::string(path) : fmt::format("{:?}", path);
}

}  // namespace

LogEntry::LogEntry(const Log& log, std::string_view method, std::string_view path)
    : log_(log), route_(printable(method) + " " + printable(path)) {}

LogEntry::~LogEntry() {
  if (routine_ && status_ == 200) return;
  log_(fmt::format("{} {} in {:.0f} ms{}", route_, status_, milliseconds(Clock::now() - start_),
                   details_));
}

void LogEntry::add(std::string_view detail) {
  details_ += details_.empty() ? ": " : ", ";
  details_ += detail;
}

void LogEntry::add_prefill(const Answer& answer) {
  if (answer.ttft_ms == 0) return;
  add(fmt::format("prefill {} in {:.0f} ms", plan_text(answer.outcome.plan), answer.ttft_ms));
}

void LogEntry::add_fallbacks(const Outcome& outcome) {
  for (const std::string& note : outcome.notes) log_(fmt::format("warning: {}: {}", route_, note));
}

}  // namespace pd::server
