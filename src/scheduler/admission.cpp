// The part of the scheduler that chooses which waiting requests begin, and from which prefix.

#include <algorithm>
#include <utility>

#include "scheduler/scheduler.h"

namespace pd {

// A place goes to the group that has the fewest, and groups that tie take turns.
// When none is free, the group with the most gives one up, if that leaves the two no further apart.
void Scheduler::admit() {
  const std::size_t most = std::min<std::size_t>(max_active_, limits_.parallel);
  while (!waiting_.empty()) {
    std::map<Job::Group, int> places;
    SeqId youngest_of_largest = 0;
    int largest = 0;
    for (const auto& [seq, job] : active_) {
      if (++places[job.group()] < largest) continue;
      largest = places[job.group()];
      youngest_of_largest = seq;
    }
    const bool full = active_.size() >= most;
    int fewest = full ? largest - 1 : INT_MAX;
    auto next = waiting_.end();
    for (auto job = waiting_.begin(); job != waiting_.end(); ++job) {
      if (places[job->group()] >= fewest || should_wait(*job)) continue;
      fewest = places[job->group()];
      next = job;
    }
    if (next == waiting_.end()) return;

    Job admitted = std::move(*next);
    waiting_.erase(next);
    if (admitted.request.group != 0) {
      std::ranges::stable_partition(
          waiting_, [&](const Job& job) { return job.group() != admitted.group(); });
    }
    if (full) {
      const bool keep_kv = active_.at(youngest_of_largest).request.keep_kv;
      waiting_.push_front(release(youngest_of_largest, keep_kv));
    }
    for (auto& [seq, job] : active_) job.alone = false;
    admitted.alone = active_.empty() && ending_.empty() && filling_.empty() &&
                     !(saver_ && saver_->holds_memory());
    const SeqId seq = next_seq_++;
    start(seq, active_[seq] = std::move(admitted));
  }
}

// The longest start of the job's tokens, short of the last, that the decode runner can go on
// from: in a finished request, or in a running one that keeps its KV.
PrefixCache::Found Scheduler::longest_held(const Job& job) const {
  const auto tokens = std::span(job.tokens).first(job.is_scoring() ? job.scored : job.known() - 1);
  const Positions& stops = job.request.tee_stops;
  PrefixCache::Found best = decode_.cache.find(tokens, job.request.cache_salt, stops);
  for (const auto* jobs : {&active_, &ending_}) {
    for (const auto& [seq, other] : *jobs) {
      if (&other == &job || !other.shares_kv_with(job)) continue;
      const Positions held = held_by(other);
      const int length = resume_point(retention_, held, common_length(other.tokens, tokens), stops);
      if (length > best.length) best = {{seq, length}, held};
    }
  }
  return best;
}

// Whether a running request is about to compute a page or more that this one would compute again,
// or one that this goes on from is about to be cached.
bool Scheduler::should_wait(const Job& job) const {
  if (job.is_scoring()) return false;
  for (const auto& [seq, other] : ending_) {
    if (other.shares_kv_with(job) && common_length(other.tokens, job.tokens) == other.known()) {
      return true;
    }
  }
  return std::ranges::any_of(active_, [&](const auto& entry) {
    const Job& other = entry.second;
    if (!other.shares_kv_with(job) || other.confirmed >= other.prompt_length()) return false;
    // Its checkpoints are not planned yet.
    if (other.restoring) {
      return common_length(other.tokens, job.tokens) - longest_held(job).length >= kPageTokens;
    }
    Positions planned(other.checkpoints.begin(), other.checkpoints.end());
    const bool rewinds = retention_.keeps_all(other.known());
    if (rewinds) planned.insert(other.known());
    const int shared = retention_.latest(planned, common_length(other.tokens, job.tokens));
    // Some parts are confirmed all at once, which is too long to wait for a little of one.
    if (!other.parts.empty() &&
        (other.by_layer || !other.parts.front().lane->worker->capacity().holds_kv) &&
        2 * shared < other.prompt_length() + other.confirmed) {
      return false;
    }
    return shared - other.confirmed >= (rewinds ? kPageTokens : 1) &&
           shared - longest_held(job).length >= kPageTokens;
  });
}

void Scheduler::start(SeqId seq, Job& job) {
  const PrefixCache::Found cached = longest_held(job);
  decode_.worker->open(seq, cached.length > 0 ? std::optional<Prefix>(cached) : std::nullopt);
  if (!job.has_answered()) job.outcome.plan.clear();
  job.confirm(kCache, {0, cached.length});
  if (!restore(seq, job, cached.held)) go_on(seq, job, cached.held);
}

// From what the job's sequence has been given, which can also go on from `held`.
void Scheduler::go_on(SeqId seq, Job& job, const Positions& held) {
  for (int at = job.request.tee_from; job.request.tee && at < job.confirmed;) {
    const int stop = chunk_end(at, job.confirmed, job.request.tee_stops);
    decode_.worker->export_kv(seq, {std::exchange(at, stop), stop}, job.request.tee);
  }
  plan_checkpoints(seq, job, held);
  assign(seq, job);
}

}  // namespace pd
