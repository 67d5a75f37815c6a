#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "planner/plan.h"

namespace pd::planner {

// Keeps the devices' rates up to date from one request to the next. For one thread at a time.
class Planner {
 public:
  struct Member {
    std::string name;
    Capacity capacity;
    int host_threads = 0;
    // Runners that are alike share one. Null if it is not to be measured.
    std::shared_ptr<Profile> profile;
    std::function<std::string()> trouble;  // optional: why it should not be tried now, or ""
  };

  // The first member decodes. See Situation for `named`.
  Planner(ModelSpec spec, std::vector<Member> members, std::vector<int> named);

  // With every device loaded and idle, and nothing cached.
  Situation situation(int prompt_tokens) const;

  // From a request that had the devices to itself: how long each share kept its device busy, and
  // how long the last KV then took to land.
  void learn(const Situation& situation, const Plan& plan, std::span<const double> busy_ms,
             double handoff_ms);

 private:
  void refit();

  ModelSpec spec_;
  std::vector<Member> members_;
  Situation idle_;
};

}  // namespace pd::planner
