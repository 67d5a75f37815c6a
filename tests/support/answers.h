#pragma once

#include <ostream>
#include <vector>

#include "scheduler/scheduler.h"

namespace pd {

inline void PrintTo(const PlanPart& part, std::ostream* out) {
  *out << part.device << " [" << part.tokens.begin << ", " << part.tokens.end << ")";
}

namespace test {

// The first worker decodes. `readers` are as --prefill would name them, and count as equally fast.
// All count as CPUs, whose long steps are sliced.
template <class... Workers>
Scheduler scheduler_of(const ModelSpec& spec, std::vector<int> readers,
                       const SchedulerLimits& limits, Workers... given) {
  std::vector<std::unique_ptr<Worker>> workers;
  (workers.push_back(std::move(given)), ...);
  std::erase(workers, nullptr);
  std::vector<planner::Planner::Member> members;
  members.reserve(workers.size());
  for (const auto& worker : workers) members.push_back({worker->name(), worker->capacity(), 1});
  return {std::move(workers), {spec, std::move(members), std::move(readers)}, limits};
}

struct Collected {
  std::vector<OutputToken> tokens;
  Outcome outcome;

  std::vector<Token> ids() const {
    std::vector<Token> all;
    all.reserve(tokens.size());
    for (const OutputToken& token : tokens) all.push_back(token.id);
    return all;
  }
};

// Waits for a request to end.
inline Collected collect(const Scheduler::Events& events) {
  Collected answer;
  Event event = events->pop();
  for (; std::holds_alternative<OutputToken>(event); event = events->pop()) {
    answer.tokens.push_back(std::get<OutputToken>(event));
  }
  answer.outcome = std::get<Outcome>(event);
  return answer;
}

}  // namespace test
}  // namespace pd
