// The part of the scheduler that chooses where sequences keep checkpoints.

#include "scheduler/checkpoints.h"

#include <algorithm>
#include <bit>

#include "scheduler/scheduler.h"

namespace pd {
namespace {

// These three add up to less than a page, which is the most that a prompt should read again.
constexpr int kAnswerOpening = 16;  // a template may rewrite this much of a prompt's end
constexpr int kNearPlace = 32;
constexpr int kNearStart = 8;  // so close to a cached prefix, a place is served by that

constexpr int kFirstInSeries = 512;

}  // namespace

bool is_in_checkpoint_series(int position) {
  return position >= kFirstInSeries && std::has_single_bit(static_cast<unsigned>(position));
}

std::vector<int> checkpoint_places(int length, std::span<const int> hints) {
  std::vector<int> wanted = {length - kAnswerOpening};
  for (const int hint : hints) {
    wanted.push_back(std::min(hint, length - 1));
    if (wanted.back() > length - kAnswerOpening) wanted.front() = wanted.back();
  }
  for (int at = static_cast<int>(std::bit_floor(length - 1U)); at >= kFirstInSeries; at /= 2) {
    wanted.push_back(at);
  }

  Positions apart = {0};
  for (const int place : Positions(wanted.begin(), wanted.end())) {
    if (place - *apart.rbegin() > kNearPlace || is_in_checkpoint_series(place)) apart.insert(place);
  }
  std::vector<int> places;
  for (const int place : wanted) {
    const int nearest = *std::prev(apart.upper_bound(std::max(place, 0)));
    if (nearest > 0 && std::ranges::count(places, nearest) == 0) places.push_back(nearest);
  }
  return places;
}

std::vector<int> guessed_hints(int length) {
  std::vector<int> hints;
  for (const int question : {128, 512, 2048}) {
    if (2 * question <= length) hints.push_back(length - question);
  }
  return hints;
}

// Where the decode runner is sure to be able to go on from, whatever steps are in flight.
Positions Scheduler::held_by(const Job& job) const {
  Positions held;
  for (const int position : job.checkpoints) {
    if (position <= job.confirmed) held.insert(position);
  }
  if (!job.has_room || job.submitted == job.confirmed || retention_.keeps_all(job.submitted)) {
    held.insert(job.confirmed);
  }
  return held;
}

// `inherited` is what the prefix that the job has just been opened from can go on from.
void Scheduler::plan_checkpoints(SeqId seq, Job& job, Positions inherited) {
  if (retention_.keeps_all(job.limit)) return;
  inherited.erase(inherited.upper_bound(job.confirmed), inherited.end());
  inherited.insert(job.confirmed);

  // A prompt that parts from another far from any checkpoint shows where more may do so.
  const Request& request = job.request;
  std::vector<int> hints = request.checkpoint_hints;
  int shared = decode_.cache.find_shared(job.tokens, request.cache_salt).length;
  for (const auto& [id, other] : active_) {
    if (id == seq || !other.shares_kv_with(job)) continue;
    shared = std::max(shared, common_length(other.tokens, job.tokens));
  }
  if (shared > job.confirmed + kPageTokens && !request.handover) hints.push_back(shared);

  std::vector<int> wanted;
  const auto add = [&](int place, int slack) {
    const bool is_ahead = place > job.confirmed + slack;
    wanted.push_back(is_ahead ? place : retention_.latest(inherited, place));
  };
  for (auto stop = request.tee_stops.rbegin(); stop != request.tee_stops.rend(); ++stop) {
    add(*stop, 0);
  }
  for (const int place : checkpoint_places(job.prompt_length(), hints)) add(place, kNearStart);
  for (const int position : inherited) {
    if (position == job.confirmed || position > job.prompt_length()) wanted.push_back(position);
  }
  set_checkpoints(seq, job, request.keep_kv && !job.is_frugal ? wanted : std::vector<int>());
}

// For an answer whose token at `position` is about to be run.
void Scheduler::roll_checkpoints(SeqId seq, Job& job, int position) {
  if (position % kAnswerCheckpointStride != 0 || !job.request.keep_kv || job.is_frugal ||
      retention_.keeps_all(std::min(position + kAnswerCheckpointStride, job.limit))) {
    return;
  }
  std::vector<int> wanted = job.checkpoints;
  std::erase_if(wanted, [&](int old) {
    return old > job.prompt_length() && old < position - kAnswerCheckpointStride &&
           !is_in_checkpoint_series(old);
  });
  wanted.push_back(position);
  set_checkpoints(seq, job, wanted);
}

// Keeps as many of `wanted` as fit half of the cache that other requests' checkpoints leave. The
// other half is for their checkpoints to come, and for finished sequences.
void Scheduler::set_checkpoints(SeqId seq, Job& job, const std::vector<int>& wanted) {
  job.checkpoints.clear();
  job.checkpoint_bytes = 0;
  const std::size_t allowance = cache_room(decode_) / 2;
  // A sequence's own memory is not the cache's. The position after its end stands for that.
  const int end = job.known() + 1;
  const std::size_t own_bytes = retention_.bytes({end}, 0, kPageTokens);
  Positions kept = {end};
  for (const int position : wanted) {
    if (position == 0 || !kept.insert(position).second) continue;
    const std::size_t bytes = retention_.bytes(kept, 0, kPageTokens) - own_bytes;
    if (bytes > allowance) {
      kept.erase(position);
      continue;
    }
    job.checkpoints.push_back(position);
    job.checkpoint_bytes = bytes;
  }
  kept.erase(end);
  decode_.worker->set_checkpoints(seq, std::move(kept));
  for (const SeqId old : decode_.cache.shrink_to(cache_room(decode_))) decode_.worker->close(old);
}

std::size_t Scheduler::running_checkpoint_bytes() const {
  std::size_t total = 0;
  for (const auto* jobs : {&active_, &ending_}) {
    for (const auto& [seq, job] : *jobs) total += job.checkpoint_bytes;
  }
  return total;
}

// For finished sequences.
std::size_t Scheduler::cache_room(const Lane& lane) const {
  return lane.cache_budget - (&lane == &decode_ ? running_checkpoint_bytes() : 0);
}

// What of a sequence goes into a lane's cache: as much as fits of what it can go on from, by value.
PrefixCache::Entry Scheduler::entry_for(const Lane& lane, const Job& job) const {
  const std::size_t room = cache_room(lane);
  const bool holds_kv = lane.worker->capacity().holds_kv;
  const Retention& retention = lane.cache.retention();
  const auto longest_within = [&](std::size_t position_bytes) {
    if (position_bytes == 0) return 0;
    const std::size_t most = room / position_bytes / kPageTokens * kPageTokens;
    return static_cast<int>(std::min<std::size_t>(job.confirmed, most));
  };

  PrefixCache::Entry entry = {.salt = job.request.cache_salt};
  int length = 0;
  if (&lane != &decode_ && holds_kv && !retention.keeps_all(job.confirmed)) {
    // The next prompt's states and windows will come from the decode runner in any case.
    length = longest_within(retention.full_position_bytes());
    entry.bytes = round_up(length, kPageTokens) * retention.full_position_bytes();
  } else {
    const Positions held = &lane == &decode_ ? held_by(job) : Positions{job.confirmed};
    std::vector<int> wanted = job.checkpoints;
    wanted.insert(wanted.begin() + (wanted.empty() ? 0 : 1), job.confirmed);
    wanted.push_back(retention.latest(held, longest_within(retention.position_bytes())));
    for (const int position : wanted) {
      if (position == 0 || retention.latest(held, position) != position) continue;
      if (entry.held.insert(position).second &&
          retention.bytes(entry.held, 0, kPageTokens) > room) {
        entry.held.erase(position);
      }
    }
    length = entry.held.empty() ? 0 : *entry.held.rbegin();
    entry.bytes = retention.bytes(entry.held, 0, kPageTokens);
  }
  entry.tokens.assign(job.tokens.begin(), job.tokens.begin() + length);
  return entry;
}

}  // namespace pd
