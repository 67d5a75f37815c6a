#pragma once

#include <functional>
#include <memory>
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
    // Runners that are alike share one. All are null if nothing is to be measured.
    std::shared_ptr<Profile> profile;
    std::function<std::string()> trouble;  // optional: why it should not be tried now, or ""
  };

  // The first member decodes. See Situation for `named`.
  Planner(ModelSpec spec, std::vector<Member> members, std::vector<int> named);

  // With every device loaded and idle, and nothing cached.
  Situation situation(int prompt_tokens) const;

  // Of a request that had the devices to itself.
  struct Times {
    std::vector<double> busy_ms;  // [plan.shares]: in steps
    double import_ms = 0;         // the decoder's, for all the KV that it was handed
    double first_token_ms = 0;
    std::optional<RemoteTiming> remote;  // if another machine read, and reported
  };
  void learn(const Situation& situation, const Plan& plan, const Times& times);

 private:
  void refit();
  void correct(Situation situation, const Plan& plan, double first_token_ms);

  ModelSpec spec_;
  std::vector<Member> members_;
  Situation idle_;
};

}  // namespace pd::planner
