#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <vector>

#include "base/channel.h"
#include "planner/planner.h"
#include "scheduler/chunked_prefill.h"
#include "scheduler/drafts/lookup.h"
#include "scheduler/logit_editor.h"
#include "scheduler/prefix_cache.h"
#include "scheduler/request.h"
#include "scheduler/worker.h"

// What the scheduler's thread knows of each runner and each request.
namespace pd {

// One request's part of a step.
struct Sent {
  SeqId seq = 0;
  ChunkedPrefill::Piece piece;
  int draft = 0;  // how many of its tokens are guesses
};

struct Lane {
  std::unique_ptr<Worker> worker;
  PrefixCache cache;
  std::size_t cache_budget = 0;
  bool on_host = false;     // it computes on this machine's cores
  double full_step_ms = 0;  // at the rate of its last large step
  int steps_in_flight = 0;
  int layers_in_a_row = 0;  // sent layer by layer since the last whole step
  // A step that goes a few layers at a time, with the layers that were sent last.
  std::vector<Sent> sliced;
  bool slice_is_due = false;

  const std::string& name() const { return worker->name(); }
};

// Positions of a prompt that another runner reads, or that go layer by layer.
struct Part {
  Lane* lane = nullptr;
  ChunkedPrefill chunks;
  int layers_received = 0;  // of the part before it
};

// What an answer needs for its drafts.
struct Drafting {
  bool has_failed = false;
  Lookup lookup;
  Acceptance acceptance;
  std::vector<Token> forced;
  std::vector<float> hidden;  // rows that a prediction head has yet to get

  // If above 0, nothing is queued ahead, and the step after so many tokens are known gets a draft.
  int due_at = 0;
  bool is_ready = false;  // that draft has been asked for
  Draft draft;
  std::vector<LogitEdits> edits;  // after each guess, if they follow the answer
  int length = 0;                 // how much of the draft is worth checking
};

struct Job {
  Request request;
  std::shared_ptr<Channel<Event>> events;
  std::vector<Token> tokens;  // the prompt, then the answer so far
  int limit = 0;              // the most that `tokens` may grow to
  int scored = 0;             // positions whose next token, in the prompt, has been reported
  std::shared_ptr<LogitEditor> editor;  // another thread has it while the job awaits its edits
  bool awaits_edits = false;
  LogitEdits edits;  // for the token after `tokens`
  Drafting drafting;
  Outcome outcome;
  Clock::time_point arrived;
  std::shared_ptr<Timeline> timeline;
  std::vector<const Lane*> failed;  // these are not tried again
  bool is_frugal = false;  // for want of memory: with no checkpoints, on the decode runner alone
  bool is_saved = false;   // it may go on from the disk, and goes there when it ends
  std::shared_ptr<std::atomic<bool>> restoring;  // while the disk is read for it; true stops that

  // The current attempt. The parts come first, and the decode runner goes on where they end.
  planner::Situation situation;
  planner::Plan plan;
  planner::Planner::Times times;
  Clock::time_point planned;
  std::deque<Part> parts;  // those that are not yet confirmed
  bool by_layer = false;   // how they go
  bool has_room = false;   // nothing is computed until the decode runner has set memory aside
  int submitted = 0;       // positions that are in parts or in steps; at most tokens.size() + 1
  int confirmed = 0;       // positions whose KV the decode runner is known to hold
  bool alone = false;      // no other sequence has held memory during this attempt
  std::vector<int> checkpoints;  // on the decode runner, passed or not; the most valuable first
  std::size_t checkpoint_bytes = 0;
  Positions stops;  // where some runner needs the prompt's states and windows

  int known() const { return static_cast<int>(tokens.size()); }
  int prompt_length() const { return static_cast<int>(request.prompt.size()); }
  bool is_answering() const { return parts.empty() && submitted >= known() - 1; }
  bool has_answered() const { return known() > prompt_length(); }
  bool is_scoring() const { return request.scores_prompt && scored < prompt_length() - 1; }
  using Group = std::pair<std::uint64_t, const void*>;
  Group group() const { return {request.group, request.group == 0 ? events.get() : nullptr}; }
  bool shares_kv_with(const Job& other) const {
    return request.keep_kv && request.cache_salt == other.request.cache_salt;
  }

  Part* part_on(const Lane& lane) {
    const auto found = std::ranges::find(parts, &lane, &Part::lane);
    return found == parts.end() ? nullptr : &*found;
  }

  void go_back_to(int position) {
    confirmed = position;
    if (has_answered()) return;
    std::erase_if(outcome.plan, [&](const PlanPart& ran) { return ran.tokens.begin >= position; });
    if (!outcome.plan.empty()) outcome.plan.back().tokens.end = position;
  }

  void confirm(const std::string& device, Range positions) {
    confirmed = positions.end;
    positions.end = std::min(positions.end, prompt_length());
    if (positions.empty() || has_answered()) return;
    std::vector<PlanPart>& ran = outcome.plan;
    if (ran.empty() || ran.back().device != device) ran.push_back({device, positions});
    ran.back().tokens.end = positions.end;
  }
};

}  // namespace pd
