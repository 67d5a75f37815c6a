#include "scheduler/scheduler.h"

#include <algorithm>
#include <utility>

#include "scheduler/checkpoints.h"

namespace pd {
namespace {

std::vector<Lane> make_lanes(std::vector<std::unique_ptr<Worker>> workers,
                             const planner::Situation& idle, const SchedulerLimits& limits) {
  // Of another machine we keep only the tokens, as a guess at what its own cache holds.
  constexpr std::size_t kRemotePositions = 1 << 16;
  std::vector<Lane> lanes;
  for (std::unique_ptr<Worker>& worker : workers) {
    const bool is_here = worker->capacity().holds_kv;
    const std::size_t budget =
        is_here ? limits.cache_bytes.value_or(worker->kv_bytes() / 2) : kRemotePositions;
    lanes.push_back({std::move(worker), PrefixCache(is_here ? idle.retention : Retention()), budget,
                     idle.devices[lanes.size()].host_threads > 0});
  }
  return lanes;
}

}  // namespace

void check_prompt_length(std::size_t tokens, int context, std::string_view remedy) {
  if (tokens == 0) fail("the prompt is empty; give it at least one token");
  if (tokens > context) throw PromptTooLong(std::to_string(tokens), context, remedy);
}

Scheduler::Scheduler(std::vector<std::unique_ptr<Worker>> workers, planner::Planner planner,
                     const SchedulerLimits& limits, std::function<void()> check_weights,
                     Drafters drafters, const saved::Options& saving)
    : planner_(std::move(planner)),
      layers_(planner_.situation(1).layers),
      retention_(planner_.situation(1).retention),
      limits_(limits),
      check_weights_(std::move(check_weights)),
      lanes_(make_lanes(std::move(workers), planner_.situation(1), limits)),
      decode_(lanes_[planner::kDecoder]),
      drafters_(std::move(drafters)),
      step_times_(decode_.worker->capacity().drafts.token_cost,
                  decode_.worker->capacity().drafts.first_cost),
      round_times_(decode_.worker->capacity().drafts.token_cost) {
  limits_.parallel = std::min(limits_.parallel, decode_.worker->capacity().step_outputs);
  if (!saving.folder.empty()) {
    saver_.emplace(saving, retention_, *decode_.worker, [this] { return unfinished_ > 0; });
    restorer_.emplace(saving, retention_, *decode_.worker);
  }
  thread_ = std::thread([this] { serve(); });
}

Scheduler::~Scheduler() {
  inbox_.push(nullptr);
  thread_.join();
  restorer_.reset();
  for (const SeqId seq : filling_) decode_.worker->close(seq);
  saver_.reset();
  // Workers hold sinks into one another, so all stop before any is destroyed.
  for (Lane& lane : lanes_) lane.worker->stop();
}

SchedulerLoad Scheduler::load() const {
  const Worker& decode = *decode_.worker;
  const int running = running_;
  return {
      running,           std::max(unfinished_ - running, 0),
      decode.kv_bytes(), decode.kv_bytes() - std::min(decode.kv_bytes(), decode.free_kv_bytes()),
      cache_bytes_,      computed_tokens_};
}

Scheduler::Events Scheduler::submit(Request request) {
  check_prompt_length(request.prompt.size(), context());
  const int length = static_cast<int>(request.prompt.size());
  if (request.max_tokens < 1) fail<UsageError>("ask for at least one token");
  check_sampling(request.sampling);
  const bool is_saved = saver_ && request.keep_kv;
  if (is_saved && request.checkpoint_hints.empty() && !request.handover && !request.tee) {
    request.checkpoint_hints = guessed_hints(length);
  }
  if (limits_.cache_bytes == 0) request.keep_kv = false;

  Job job = {.events = std::make_shared<Channel<Event>>(),
             .tokens = request.prompt,
             .limit = length + std::clamp(context() - length, 1, request.max_tokens),
             .editor = std::make_shared<LogitEditor>(request),
             .arrived = Clock::now(),
             .timeline = std::make_shared<Timeline>(),
             .is_saved = is_saved};
  job.edits = job.editor->edits();
  if (++unfinished_ - limits_.parallel > limits_.waiting) {
    --unfinished_;
    fail<Busy>("the queue is full, with {} requests waiting; try again later", limits_.waiting);
  }
  job.request = std::move(request);
  Events events = job.events;
  inbox_.push([this, next = std::move(job)]() mutable { waiting_.push_back(std::move(next)); });
  return events;
}

void Scheduler::cancel(const Events& events) {
  inbox_.push([this, events] { end(events, Finish::kCancelled); });
}

// A GPU rests between two steps with drafts, for as long as this thread takes to wake.
std::function<void()> Scheduler::next_message() {
  while (Clock::now() < watch_until_) {
    if (auto message = inbox_.pop_within({})) return std::move(*message);
    std::this_thread::yield();
  }
  return inbox_.pop();
}

void Scheduler::serve() {
  while (true) {
    // Take in all that has happened before planning, so that requests batch.
    for (std::optional message = next_message(); message;
         message = inbox_.pop_within(patience_for_edits())) {
      if (*message) {
        (*message)();
        continue;
      }
      for (Job& job : waiting_) report(job, Finish::kCancelled);
      while (!active_.empty()) finish(active_.begin()->first, Finish::kCancelled);
      for (const auto& [seq, job] : ending_) {
        save(seq, job);
        decode_.worker->close(seq);
      }
      return;
    }
    admit();
    running_ = static_cast<int>(active_.size());
    cache_bytes_ = decode_.cache.bytes() + running_checkpoint_bytes();
    for (Lane& lane : lanes_) {
      while (lane.steps_in_flight < lane.worker->capacity().steps && send_step(lane)) continue;
    }
  }
}

Job* Scheduler::find(SeqId seq) {
  const auto found = active_.find(seq);
  return found == active_.end() ? nullptr : &found->second;
}

Job* Scheduler::find(const Events& events) {
  for (auto& [seq, job] : active_) {
    if (job.events == events) return &job;
  }
  const auto job = std::ranges::find(waiting_, events, &Job::events);
  return job == waiting_.end() ? nullptr : &*job;
}

planner::Situation Scheduler::situation_for(Job& job) {
  planner::Situation now = planner_.situation(job.known());
  now.checkpoints = job.request.tee_stops;
  now.checkpoints.insert(job.checkpoints.begin(), job.checkpoints.end());
  if (job.is_scoring() || job.is_frugal) {
    now.named = {planner::kDecoder};  // only it has logits, and alone it needs the least memory
  } else if (const std::optional<Handover>& handover = job.request.handover) {
    const auto named = std::ranges::find(lanes_, handover->device, &Lane::name);
    if (named != lanes_.end()) {
      now.named = {static_cast<int>(named - lanes_.begin())};
    } else {
      job.outcome.notes.emplace_back(
          "the request names a prefill worker that is not among --peer, so it was not used");
      job.request.handover.reset();
    }
  }

  now.devices[planner::kDecoder].held = job.confirmed;
  for (int i = 0; i < std::ssize(lanes_); ++i) {
    const Lane& lane = lanes_[i];
    planner::Device& device = now.devices[i];
    device.free_bytes = lane.worker->free_kv_bytes() + lane.cache.bytes();
    if (&lane == &decode_) continue;
    device.held = device.capacity.holds_kv
                      ? held_on(lane, job).length
                      : lane.cache.find(job.tokens, job.request.cache_salt).length;
    // Two servers that name each other must not pass a prompt back and forth.
    if (std::ranges::count(job.failed, &lane) > 0 ||
        (job.request.tee && !device.capacity.holds_kv)) {
      device.obstacle = "it cannot be used for this request";
      if (std::erase(now.named, i) > 0 && now.named.empty()) now.named = {planner::kDecoder};
    }
  }

  for (const auto& [seq, other] : active_) {
    if (&other == &job) continue;
    now.answers += other.is_answering();
    now.devices[planner::kDecoder].queued_tokens += std::max(other.known() - other.submitted, 0);
    for (const Part& part : other.parts) {
      now.devices[part.lane - lanes_.data()].queued_tokens += part.chunks.work_left();
    }
  }
  return now;
}

// The most of what is confirmed that another runner has.
Prefix Scheduler::held_on(const Lane& helper, const Job& job) const {
  const Retention& retention = helper.cache.retention();
  const std::span tokens(job.tokens);
  if (retention.keeps_all(job.confirmed)) {
    const PrefixCache::Found found =
        helper.cache.find(tokens.first(job.confirmed), job.request.cache_salt);
    return {found.seq, found.length};
  }
  Prefix start = helper.cache.find_shared(
      tokens.first(retention.full_attention_before(job.confirmed)), job.request.cache_salt);
  start.only_full_attention = true;
  return start;
}

// Windows give nothing back until the last layer has passed, so memory may allow fewer than usual.
int Scheduler::streamed_at_once(const Lane& lane, const Job& job) const {
  const Capacity& capacity = lane.worker->capacity();
  const std::size_t own = retention_.bytes({job.known()}, job.confirmed, kPageTokens);
  const auto fit = [&](int tokens) {
    const std::size_t lag = retention_.lag_bytes(job.known(), tokens + 2 * kPageTokens);
    return lag == 0 || own + job.checkpoint_bytes + lag <= lane.worker->free_kv_bytes();
  };
  const int most = capacity.streaming.most;
  return most_that_fits({std::min(capacity.step_tokens, most), most + 1}, fit);
}

// Shares out what is not yet confirmed. The decode runner always has the last token, so that it is
// the only one that samples.
void Scheduler::assign(SeqId seq, Job& job) {
  Worker& decode = *decode_.worker;
  decode.reserve(seq, job.known());
  job.situation = situation_for(job);
  job.plan = planner::choose(job.situation).plan();
  job.times = {std::vector<double>(job.plan.shares.size())};
  job.planned = Clock::now();
  const planner::Share first = job.plan.shares.front();
  const int streams_from = lanes_[first.device].worker->capacity().streaming.least;
  const bool streams = streams_from > 0 && first.tokens.size() >= streams_from && !job.is_scoring();
  job.by_layer =
      job.plan.readers.size() > 1 || ((job.request.by_layer || streams) && !job.is_frugal);
  job.submitted = job.confirmed;
  job.parts.clear();
  const std::size_t parts = job.plan.readers.size();
  job.stops = job.situation.checkpoints;
  for (const auto [index, tokens] : std::span(job.plan.shares).first(parts)) {
    if (index != planner::kDecoder || job.by_layer) job.stops.insert(tokens.end);
  }
  for (const auto [index, tokens] : std::span(job.plan.shares).first(parts)) {
    Lane& lane = lanes_[index];
    if (&lane == &decode_ && !job.by_layer) break;
    Capacity capacity = lane.worker->capacity();
    if (capacity.streaming.most > 0) capacity.streaming.most = streamed_at_once(lane, job);
    const bool is_cut = retention_.is_recurrent() && capacity.holds_kv;
    job.parts.push_back(
        {&lane, ChunkedPrefill(tokens, layers_, capacity, is_cut ? job.stops : Positions())});
    job.submitted = tokens.end;
    if (&lane == &decode_) continue;

    // It needs the cached prefix too. What it lacks, such as the last answer in a conversation, it
    // gets from the decode runner.
    const Prefix held = held_on(lane, job);
    lane.worker->open(seq, held.length > 0 ? std::optional(held) : std::nullopt);
    if (capacity.holds_kv) {
      decode.export_kv(seq, {held.length, job.confirmed}, sink_into(lane, seq, job));
    }
  }
  job.has_room = job.parts.empty();
  if (job.has_room) return job.request.handover.reset();
  decode.sync(seq, job.confirmed, here<ItemResult>([this, seq](const ItemResult& reserved) {
                if (!find(seq)) return;
                if (!reserved.ok()) return on_decode_failure(seq, reserved);
                find(seq)->has_room = true;
              }));
}

// Goes on from what has landed, or else from a checkpoint before that. It does so under a new id:
// slabs that are still on their way then go nowhere.
Job& Scheduler::retry(SeqId seq, const Lane* culprit) {
  const SeqId fresh = next_seq_++;
  const Positions held = held_by(active_.at(seq));
  const int start = retention_.latest(held, active_.at(seq).confirmed);
  decode_.worker->open(fresh, Prefix{seq, start});
  Job& job = active_[fresh] = release(seq, false);
  if (culprit) job.failed.push_back(culprit);
  job.go_back_to(start);
  plan_checkpoints(fresh, job, held);
  assign(fresh, job);
  return job;
}

void Scheduler::replan(SeqId seq, Lane& culprit, const std::string& reason) {
  Job& job = retry(seq, &culprit);
  job.outcome.notes.push_back(
      fmt::format("{} failed ({}), so {} read the prompt from token {} on", culprit.name(), reason,
                  planner::name_of(job.plan, job.situation), job.confirmed));
}

// Drops as much of the lane's cache as the request lacks. Entries may share their pages, so this
// can take several rounds. Returns false if the cache was empty.
bool Scheduler::evict(const Job& job, Lane& lane) {
  // What waits to be saved shares the cache's pages, which could not be freed before it.
  if (&lane == &decode_ && saver_ && saver_->give_up()) return true;
  const std::size_t wanted = retention_.bytes({job.known()}, job.confirmed);
  const std::size_t free = lane.worker->free_kv_bytes();
  const std::size_t lacking = std::min(wanted > free ? wanted - free : 1, lane.cache.bytes());
  const std::vector<SeqId> dropped = lane.cache.shrink_to(lane.cache.bytes() - lacking);
  for (const SeqId entry : dropped) lane.worker->close(entry);
  return !dropped.empty();
}

bool Scheduler::evict_and_retry(SeqId seq, Lane& lane) {
  if (!evict(active_.at(seq), lane)) return false;
  retry(seq);
  return true;
}

// Out of memory with nothing cached, a request gives its KV back and is recomputed when there is
// more room. It fails only if it had the runner to itself, and has tried with the least memory.
void Scheduler::on_decode_failure(SeqId seq, const ItemResult& result) {
  if (result.status == ItemResult::Status::kOutOfMemory) {
    if (evict_and_retry(seq, decode_)) return;
    if (!active_.at(seq).alone) {
      waiting_.push_front(release(seq, false));
      max_active_ = std::max<std::size_t>(active_.size(), 1);
      return;
    }
    if (Job& job = active_.at(seq); !job.is_frugal && !retention_.keeps_all(job.limit)) {
      job.is_frugal = true;
      retry(seq);
      return;
    }
  }
  finish(seq, Finish::kFailed, result.error);
}

// Does nothing if the request has ended.
void Scheduler::end(const Events& events, Finish reason, const std::string& error) {
  if (const auto job = std::ranges::find(waiting_, events, &Job::events); job != waiting_.end()) {
    report(*job, reason, error);
    waiting_.erase(job);
  }
  for (const auto& [seq, job] : active_) {
    if (job.events == events) return finish(seq, reason, error);
  }
}

void Scheduler::finish(SeqId seq, Finish reason, const std::string& error) {
  max_active_ = SIZE_MAX;
  Job& running = active_.at(seq);
  // A step that was queued ahead cannot be undone here, but it is one that the next turn needs.
  if (reason == Finish::kStop && running.request.keep_kv && running.submitted == running.known() &&
      !retention_.keeps_all(running.submitted)) {
    report(running, reason, error);
    ending_.insert(active_.extract(seq));
    return;
  }
  if (reason != Finish::kFailed) save(seq, running);
  Job job = release(seq, running.request.keep_kv && reason != Finish::kFailed);
  report(job, reason, error);
}

void Scheduler::report(Job& job, Finish reason, const std::string& error) {
  job.outcome.finish = reason;
  job.outcome.error = error;
  job.outcome.spans = job.timeline->take();
  for (const Span& span : job.outcome.spans) job.outcome.kv_bytes += span.kv_bytes;
  --unfinished_;
  job.events->push(std::move(job.outcome));
}

Job Scheduler::release(SeqId seq, bool keep_kv) {
  Job job = std::move(active_.extract(seq).mapped());
  for (const Part& part : job.parts) {
    if (part.lane != &decode_) part.lane->worker->close(seq);
  }
  retire(decode_, seq, job, keep_kv && !job.restoring);
  if (job.restoring) *std::exchange(job.restoring, nullptr) = true;
  job.checkpoint_bytes = 0;
  job.drafting.is_ready = false;
  job.drafting.length = 0;
  job.drafting.draft.clear();
  return job;
}

// What is kept goes under a new id. That drops the steps that are still queued for the old one, and
// frees the memory past the kept positions.
void Scheduler::retire(Lane& lane, SeqId seq, const Job& job, bool keep_kv) {
  PrefixCache::Entry entry = keep_kv ? entry_for(lane, job) : PrefixCache::Entry();
  if (const int kept = static_cast<int>(entry.tokens.size()); kept > 0) {
    entry.seq = next_seq_++;
    lane.worker->open(entry.seq, Prefix{seq, kept, entry.held.empty()});
    if (!retention_.keeps_all(kept)) lane.worker->set_checkpoints(entry.seq, entry.held);
    for (const SeqId old : lane.cache.insert(std::move(entry), cache_room(lane))) {
      lane.worker->close(old);
    }
  }
  lane.worker->close(seq);
}

}  // namespace pd
