#include "engine/trace_log.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "engine/trace_file.h"

namespace pd {

TraceLog::TraceLog(std::filesystem::path file, Warn warn)
    : file_(std::move(file)), warn_(std::move(warn)) {
  check_trace_file(file_);
}

TraceLog::~TraceLog() {
  try {
    if (requests_ > 0) write();
    if (full_) warn_(fmt::format("the trace has only the first {} events", spans_.size()));
  } catch (const std::exception& error) {
    warn_(error.what());
  }
}

void TraceLog::add(const std::vector<Span>& request) {
  const std::lock_guard lock(mutex_);
  ++requests_;
  for (const Span& span : request) {
    full_ = spans_.size() == kMaxSpans;
    if (!full_) spans_.emplace_back(requests_, span);
  }
}

void TraceLog::write() {
  struct Track {
    std::size_t id = 0;
    Clock::time_point free_at;
  };
  std::map<std::string, Track> lanes;
  Json events = Json::array();
  std::ranges::stable_sort(spans_, {}, [](const auto& entry) { return entry.second.time.end; });
  for (const auto& [request, span] : spans_) {
    const bool is_transfer = span.kv_bytes > 0;
    const std::string name = is_transfer ? "transfer to " + span.device : span.device;
    const auto [entry, is_new] = lanes.try_emplace(name, Track{lanes.size() + 1});
    Track& lane = entry->second;
    if (is_new) {
      events.push_back({{"ph", "M"},
                        {"name", "thread_name"},
                        {"pid", 1},
                        {"tid", lane.id},
                        {"args", {{"name", name}}}});
    }
    // Slabs queue for a device, and the events of one lane may not overlap in part.
    const auto begin = is_transfer ? std::max(span.time.begin, lane.free_at) : span.time.begin;
    lane.free_at = span.time.end;
    Json details = {{"request", request},
                    {"tokens", {span.tokens.begin, span.tokens.end}},
                    {"layers", {span.layers.begin, span.layers.end}}};
    if (is_transfer) details["bytes"] = span.kv_bytes;
    events.push_back({{"ph", "X"},
                      {"name", span.layers.size() == 1 ? fmt::format("layer {}", span.layers.begin)
                               : span.tokens.size() == 1 ? "token"
                                                         : "prompt"},
                      {"pid", 1},
                      {"tid", lane.id},
                      {"ts", 1e3 * milliseconds(begin - start_)},
                      {"dur", 1e3 * milliseconds(span.time.end - begin)},
                      {"args", details}});
  }
  write_trace_file(file_, events.dump(-1, ' ', false, Json::error_handler_t::replace));
}

}  // namespace pd
