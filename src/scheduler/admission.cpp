// The part of the scheduler that chooses which waiting requests begin, and from which prefix.

#include <algorithm>

#include "device/kv_pages.h"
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
    admitted.alone = active_.empty();
    const SeqId seq = next_seq_++;
    start(seq, active_[seq] = std::move(admitted));
  }
}

// The longest start of the job's tokens, short of the last, that the decode runner holds: for a
// finished request, or for a running one that keeps its KV.
std::optional<Prefix> Scheduler::longest_held(const Job& job) const {
  const auto tokens = std::span(job.tokens).first(job.is_scoring() ? job.scored : job.known() - 1);
  std::optional<Prefix> best = decode_.cache.find(tokens, job.request.cache_salt);
  for (const auto& [seq, other] : active_) {
    if (&other == &job || !other.shares_kv_with(job)) continue;
    const int length = std::min(common_length(other.tokens, tokens), other.confirmed);
    if (length > (best ? best->length : 0)) best = {seq, length};
  }
  return best;
}

// Whether a running request is about to compute a page or more that this one would compute again.
bool Scheduler::should_wait(const Job& job) const {
  if (job.is_scoring()) return false;
  return std::ranges::any_of(active_, [&](const auto& entry) {
    const Job& other = entry.second;
    if (!other.shares_kv_with(job) || other.confirmed >= other.prompt_length()) return false;
    const int shared = common_length(other.tokens, job.tokens);
    // Some parts are confirmed all at once, which is too long to wait for a little of one.
    if (!other.parts.empty() &&
        (other.by_layer || !other.parts.front().lane->worker->capacity().holds_kv) &&
        2 * shared < other.prompt_length() + other.confirmed) {
      return false;
    }
    return shared - other.confirmed >= kPageTokens &&
           shared - longest_held(job).value_or(Prefix()).length >= kPageTokens;
  });
}

void Scheduler::start(SeqId seq, Job& job) {
  const std::optional<Prefix> cached = longest_held(job);
  decode_.worker->open(seq, cached);
  if (!job.has_answered()) job.outcome.plan.clear();
  job.confirm(kCache, {0, cached ? cached->length : 0});
  if (job.request.tee && job.request.tee_from < job.confirmed) {
    decode_.worker->export_kv(seq, {job.request.tee_from, job.confirmed}, job.request.tee);
  }
  assign(seq, job);
}

}  // namespace pd
