#pragma once

#include <ostream>
#include <vector>

#include "scheduler/scheduler.h"

namespace pd {

inline void PrintTo(const PlanPart& part, std::ostream* out) {
  *out << part.device << " [" << part.tokens.begin << ", " << part.tokens.end << ")";
}

namespace test {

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
