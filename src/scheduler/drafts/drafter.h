#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "device/runner.h"
#include "scheduler/drafts/acceptance.h"

namespace pd {

struct DraftRequest {
  SeqId seq = 0;
  std::vector<Token> tokens;  // all so far
  // If the drafter wants them: the hidden states that the last tokens were drawn from, for those
  // since the sequence's last request.
  std::vector<float> hidden;
  std::string cache_salt;
  Sampling sampling;  // a drafter that draws with the same seed agrees more often
  int most = 0;
  // It stops once a further guess has less than this chance of being kept.
  float least_chance = 0;
  Acceptance acceptance;
};

// A model that guesses how answers go on. Nothing that it does can change them.
class Drafter {
 public:
  virtual ~Drafter() = default;

  virtual bool wants_hidden() const = 0;
  // What a guess is expected to cost, as a share of one plain step.
  virtual double round_cost() const = 0;
  // A draft for each, which may be empty. For one thread at a time, and it may throw.
  virtual std::vector<Draft> propose(std::span<const DraftRequest> requests) = 0;
};

// Where a scheduler's drafts come from. With none of these, it does not draft.
struct Drafters {
  bool lookup = false;
  bool forced = false;  // tokens that a request's guide leaves no choice about
  std::shared_ptr<Drafter> model;
  bool as_if_free = false;  // for tests, whose models are too small for a draft to pay
  int longest = 15;         // for benchmarks
};

}  // namespace pd
