#include "scheduler/scheduler.h"

#include <algorithm>
#include <utility>

#include "device/kv_pages.h"
#include "scheduler/steering.h"

namespace pd {
namespace {

int length_of(const std::vector<Token>& tokens) { return static_cast<int>(tokens.size()); }

}  // namespace

void check_prompt_length(std::size_t tokens, int context) {
  if (tokens == 0) fail("the prompt is empty; give it at least one token");
  if (tokens > context) {
    fail("the prompt has {} tokens and the context holds {}; shorten it or raise --context", tokens,
         context);
  }
}

Scheduler::Scheduler(int layers, std::unique_ptr<Worker> decode, std::unique_ptr<Worker> prefill,
                     const SchedulerLimits& limits, std::vector<std::unique_ptr<Worker>> peers)
    : layers_(layers), limits_(limits), decode_(make_lane(std::move(decode))) {
  if (prefill) usual_helper_ = &helpers_.emplace_back(make_lane(std::move(prefill)));
  for (std::unique_ptr<Worker>& peer : peers) helpers_.push_back(make_lane(std::move(peer)));
  limits_.parallel = std::min(limits_.parallel, decode_.worker->capacity().step_outputs);
  thread_ = std::thread([this] { serve(); });
}

Scheduler::Lane Scheduler::make_lane(std::unique_ptr<Worker> worker) const {
  if (!worker->capacity().holds_kv) return {std::move(worker), PrefixCache()};
  const std::size_t bytes = limits_.cache_bytes.value_or(worker->kv_bytes() / 2);
  return {std::move(worker), PrefixCache(bytes / limits_.position_bytes)};
}

Scheduler::~Scheduler() {
  inbox_.push(nullptr);
  thread_.join();
  // Workers hold sinks into one another, so all stop before any is destroyed.
  for (Lane& helper : helpers_) helper.worker->stop();
  decode_.worker->stop();
}

SchedulerLoad Scheduler::load() const {
  const Worker& decode = *decode_.worker;
  const int running = running_;
  return {running,
          std::max(unfinished_ - running, 0),
          decode.kv_bytes(),
          decode.kv_bytes() - std::min(decode.kv_bytes(), decode.free_kv_bytes()),
          cached_positions_ * limits_.position_bytes,
          computed_tokens_};
}

Scheduler::Events Scheduler::submit(Request request) {
  check_prompt_length(request.prompt.size(), context());
  const int length = length_of(request.prompt);
  if (request.max_tokens < 1) fail<UsageError>("ask for at least one token");
  check_sampling(request.sampling);
  if (limits_.cache_bytes == 0) request.keep_kv = false;

  Job job = {.events = std::make_shared<Channel<Event>>(),
             .tokens = request.prompt,
             .limit = length + std::clamp(context() - length, 1, request.max_tokens),
             .edits = edits_for(request, {}),
             .arrived = Clock::now(),
             .kv_bytes = std::make_shared<std::atomic<std::size_t>>(0)};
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
  inbox_.push([this, events] {
    if (const auto job = std::ranges::find(waiting_, events, &Job::events); job != waiting_.end()) {
      report(*job, Finish::kCancelled);
      waiting_.erase(job);
    }
    for (const auto& [seq, job] : active_) {
      if (job.events == events) return finish(seq, Finish::kCancelled);
    }
  });
}

void Scheduler::serve() {
  const auto fill = [&](Lane& lane) {
    while (lane.steps_in_flight < Runner::kMaxStepsInFlight && send_step(lane))
      ++lane.steps_in_flight;
  };
  while (true) {
    // Take in all that has happened before planning, so that requests batch.
    for (std::optional message = inbox_.pop(); message; message = inbox_.pop_within({})) {
      if (*message) {
        (*message)();
        continue;
      }
      for (Job& job : waiting_) report(job, Finish::kCancelled);
      while (!active_.empty()) finish(active_.begin()->first, Finish::kCancelled);
      return;
    }
    admit();
    running_ = static_cast<int>(active_.size());
    cached_positions_ = decode_.cache.positions();
    fill(decode_);
    for (Lane& helper : helpers_) fill(helper);
  }
}

// Wraps a handler so that a worker's call to it runs on the scheduler's thread.
template <class Result>
std::function<void(Result)> Scheduler::here(std::function<void(Result)> handler) {
  return [this, run = std::move(handler)](Result result) {
    inbox_.push([run, value = std::move(result)]() mutable { run(std::move(value)); });
  };
}

Scheduler::Job* Scheduler::find(SeqId seq) {
  const auto found = active_.find(seq);
  return found == active_.end() ? nullptr : &found->second;
}

void Scheduler::admit() {
  const std::size_t most = std::min<std::size_t>(max_active_, limits_.parallel);
  for (auto next = waiting_.begin(); next != waiting_.end() && active_.size() < most;) {
    if (should_wait(*next)) {
      ++next;
      continue;
    }
    for (auto& [seq, job] : active_) job.alone = false;
    const SeqId seq = next_seq_++;
    Job& job = active_[seq] = std::move(*next);
    next = waiting_.erase(next);
    job.alone = active_.size() == 1;
    start(seq, job);
  }
}

// The longest start of the job's tokens, short of the last, that the decode runner holds: for a
// finished request, or for a running one that keeps its KV.
std::optional<Prefix> Scheduler::longest_held(const Job& job) const {
  const auto tokens = std::span(job.tokens).first(job.tokens.size() - 1);
  std::optional<Prefix> best = decode_.cache.find(tokens);
  for (const auto& [seq, other] : active_) {
    if (&other == &job || !other.request.keep_kv) continue;
    const int length = std::min(common_length(other.tokens, tokens), other.confirmed);
    if (length > (best ? best->length : 0)) best = {seq, length};
  }
  return best;
}

// Whether a running request is about to compute a page or more that this one would compute again.
bool Scheduler::should_wait(const Job& job) const {
  return std::ranges::any_of(active_, [&](const auto& entry) {
    const Job& other = entry.second;
    if (!other.request.keep_kv || other.confirmed >= length_of(other.request.prompt)) return false;
    const int shared = common_length(other.tokens, job.tokens);
    return shared - other.confirmed >= kPageTokens &&
           shared - longest_held(job).value_or(Prefix()).length >= kPageTokens;
  });
}

Scheduler::Lane* Scheduler::choose_helper(Job& job) {
  Lane* helper = usual_helper_;
  if (const std::optional<Handover>& handover = job.request.handover) {
    const auto named = std::ranges::find(helpers_, handover->device,
                                         [](const Lane& lane) { return lane.worker->name(); });
    if (named != helpers_.end()) return &*named;
    job.outcome.notes.emplace_back(
        "the request names a prefill worker that is not among --peer, so it was not used");
    job.request.handover.reset();
  }
  // Two servers that name each other must not pass a prompt back and forth.
  return helper && job.request.tee && !helper->worker->capacity().holds_kv ? nullptr : helper;
}

// The decode runner always runs the last token itself, so that it is the only one that samples.
void Scheduler::start(SeqId seq, Job& job) {
  Worker& decode = *decode_.worker;
  const std::span<const Token> tokens = job.tokens;
  const int last = length_of(job.tokens) - 1;
  const std::optional<Prefix> cached = longest_held(job);
  decode.open(seq, cached);
  decode.reserve(seq, last + 1);
  job.outcome.plan.clear();
  job.submitted = cached ? cached->length : 0;
  confirm(job, kCache, {0, job.submitted});

  if (job.request.tee && job.request.tee_from < job.confirmed) {
    decode.export_kv(seq, {job.request.tee_from, job.confirmed}, job.request.tee);
  }

  Lane* helper = choose_helper(job);
  job.split_end = helper ? std::min(last, helper->worker->capacity().context) : 0;
  job.helper = job.split_end > job.confirmed ? helper : nullptr;
  job.lane = job.helper ? nullptr : &decode_;
  if (!job.helper) return job.request.handover.reset();

  // The prefill runner needs the cached prefix too. What it lacks, such as the last answer in a
  // conversation, it gets from the decode runner.
  const std::optional<Prefix> held = helper->cache.find(tokens.first(job.confirmed));
  helper->worker->open(seq, held);
  if (helper->worker->capacity().holds_kv) {
    decode.export_kv(seq, {held ? held->length : 0, job.confirmed}, sink_into(*helper, seq, job));
  }
  decode.sync(seq, job.confirmed, here<ItemResult>([this, seq](const ItemResult& reserved) {
                if (!find(seq)) return;
                if (!reserved.ok()) return on_decode_failure(seq, reserved);
                find(seq)->lane = find(seq)->helper;
              }));
}

// Slabs go straight from one worker to the other.
KvSink Scheduler::sink_into(Lane& lane, SeqId seq, const Job& job) {
  return [worker = lane.worker.get(), seq, bytes = job.kv_bytes](KvSlab slab) {
    *bytes += slab.bytes();
    worker->import_kv(seq, std::move(slab));
  };
}

// Returns false if the lane has nothing to do.
bool Scheduler::send_step(Lane& lane) {
  Step step = {.layers = {0, layers_}};
  std::vector<Sent> sent;
  int room = lane.worker->capacity().step_tokens;
  // Answers come first; prompts share what room is left, in order of arrival.
  std::vector<std::pair<SeqId, Job*>> queue;
  for (auto& [seq, job] : active_) {
    if (job.lane == &lane) queue.emplace_back(seq, &job);
  }
  const auto prompts = std::ranges::stable_partition(queue, [](const auto& entry) {
    return entry.second->submitted >= length_of(entry.second->tokens) - 1;
  });
  // Each answer waits for the whole step, so prompts then get shorter ones.
  const auto answers = static_cast<int>(queue.size() - prompts.size());
  if (answers > 0 && &lane == &decode_) room = std::min(room, answers + ceil_div(room, 4));
  for (const auto& [seq, job] : queue) {
    std::optional<Item> item = next_item(seq, *job, room);
    if (!item) continue;
    room -= item->size();
    computed_tokens_ += item->size();
    job->submitted = item->end();
    sent.push_back({seq, {item->start, item->end()}});
    step.items.push_back(std::move(*item));
    // Another machine batches for itself, and here each prompt would wait for the slowest.
    if (!lane.worker->capacity().holds_kv) break;
  }
  if (sent.empty()) return false;

  const auto done = [this, sent, &lane](const std::vector<ItemResult>& results) {
    if (&lane != &decode_) return on_prefilled(lane, sent, results);
    --decode_.steps_in_flight;
    for (std::size_t i = 0; i < sent.size(); ++i) on_decoded(sent[i], results[i]);
  };
  lane.worker->submit(std::move(step), here<std::vector<ItemResult>>(done));
  return true;
}

std::optional<Item> Scheduler::next_item(SeqId seq, Job& job, int room) {
  const int known = length_of(job.tokens);
  // One position beyond the known tokens is the sample still on its way, and not every request can
  // go on without seeing that.
  const int end = job.helper ? job.split_end
                  : job.submitted < known || edits_follow_answer(job.request)
                      ? known
                      : std::min(known + 1, job.limit - 1);
  const int count = std::min(end - job.submitted, room);
  if (count <= 0) return std::nullopt;

  Item item = {.seq = seq, .start = job.submitted};
  const auto first = job.tokens.begin() + item.start;
  if (item.start < known) item.tokens.assign(first, first + count);
  if (item.end() > job.request.tee_from) item.tee = job.request.tee;
  if (job.helper) {
    item.tee = [out = item.tee, across = sink_into(decode_, seq, job)](KvSlab slab) {
      if (out) out(slab);
      across(std::move(slab));
    };
    if (!job.helper->worker->capacity().holds_kv) item.history.assign(job.tokens.begin(), first);
    if (job.request.handover) item.ticket = std::exchange(job.request.handover, {})->ticket;
  } else if (item.end() >= known) {
    item.outputs = 1;
    item.sampling = job.request.sampling;
    if (item.sampling.repeat_penalty != 1) item.history.assign(job.tokens.begin(), first);
    item.edits = job.edits;
    item.want_logits = job.request.logprobs > 0;
  }
  return item;
}

// A prefill step stays in flight until its KV has landed. That bounds the bytes queued between the
// runners at two steps' worth.
void Scheduler::on_prefilled(Lane& lane, const std::vector<Sent>& sent,
                             const std::vector<ItemResult>& results) {
  const auto landing = std::make_shared<std::size_t>(sent.size());
  for (std::size_t i = 0; i < sent.size(); ++i) {
    const auto landed = [this, &lane, landing, part = sent[i], computed = results[i],
                         time = Clock::now()](const ItemResult& received) {
      if (--*landing == 0) --lane.steps_in_flight;
      on_landed(part, computed.ok() ? received : computed, time);
    };
    decode_.worker->sync(sent[i].seq, sent[i].tokens.end, here<ItemResult>(landed));
  }
}

void Scheduler::on_landed(Sent sent, const ItemResult& result, Clock::time_point prefilled) {
  Job* job = find(sent.seq);
  if (!job) return;
  if (result.status == ItemResult::Status::kOutOfMemory) drop_cache(*job->helper);
  if (!result.ok()) return abandon_split(sent.seq, result.error);
  confirm(*job, job->helper->worker->name(), sent.tokens);
  if (job->confirmed < job->split_end) return;

  if (job->tokens.size() == job->request.prompt.size()) {
    job->outcome.prefill_ms = milliseconds(prefilled - job->arrived);
    job->outcome.handoff_ms = milliseconds(Clock::now() - prefilled);
  }
  retire(*job->helper, sent.seq, *job, job->request.keep_kv);
  job->helper = nullptr;
  job->lane = &decode_;
}

void Scheduler::on_decoded(Sent sent, const ItemResult& result) {
  Job* job = find(sent.seq);
  if (!job) return;
  if (!result.ok()) return on_decode_failure(sent.seq, result);
  confirm(*job, decode_.worker->name(), sent.tokens);
  if (result.tokens.empty()) return;

  const Request& request = job->request;
  OutputToken token = {.id = result.tokens.back(), .time = Clock::now()};
  if (request.logprobs > 0) {
    token.top = top_logprobs(result.logits, request.logprobs);
    const TokenLogprob best = token.top.front();
    token.logprob = best.logprob + result.logits[token.id] - result.logits[best.id];
  }
  if (job->outcome.prefill_ms == 0)
    job->outcome.prefill_ms = milliseconds(token.time - job->arrived);
  job->tokens.push_back(token.id);
  job->events->push(std::move(token));
  if (std::ranges::count(request.eos, job->tokens.back()) > 0) {
    finish(sent.seq, Finish::kStop);
  } else if (length_of(job->tokens) == job->limit) {
    finish(sent.seq, Finish::kLength);
  } else if (edits_follow_answer(request)) {
    try {
      job->edits = edits_for(request, std::span(job->tokens).subspan(request.prompt.size()));
    } catch (const std::exception& error) {
      on_decode_failure(sent.seq, ItemResult::failure(error.what()));
    }
  }
}

void Scheduler::confirm(Job& job, const std::string& device, Range tokens) {
  job.confirmed = tokens.end;
  tokens.end = std::min(tokens.end, length_of(job.request.prompt));
  if (tokens.empty()) return;
  std::vector<PlanPart>& plan = job.outcome.plan;
  if (plan.empty() || plan.back().device != device) plan.push_back({device, tokens});
  plan.back().tokens.end = tokens.end;
}

// Goes on from what has landed, under a new id: slabs that are still on their way then go nowhere.
void Scheduler::abandon_split(SeqId seq, const std::string& reason) {
  const SeqId fresh = next_seq_++;
  decode_.worker->open(fresh, Prefix{seq, active_.at(seq).confirmed});
  Job& job = active_[fresh] = release(seq, false);
  job.outcome.notes.push_back(fmt::format("{} failed ({}), so {} read the prompt from token {} on",
                                          job.helper->worker->name(), reason,
                                          decode_.worker->name(), job.confirmed));
  job.submitted = job.confirmed;
  job.helper = nullptr;
  job.lane = &decode_;
}

// Out of memory, a request gives its KV back and is recomputed when there is more room. It fails
// only if it had the runner to itself.
void Scheduler::on_decode_failure(SeqId seq, const ItemResult& result) {
  Job& job = active_.at(seq);
  if (result.status == ItemResult::Status::kOutOfMemory) {
    const bool evicted = drop_cache(decode_);
    if (evicted || !job.alone) {
      waiting_.push_front(release(seq, false));
      if (!evicted) max_active_ = std::max<std::size_t>(active_.size(), 1);
      return;
    }
  }
  job.outcome.error = result.error;
  finish(seq, Finish::kFailed);
}

void Scheduler::finish(SeqId seq, Finish reason) {
  Job job = release(seq, active_.at(seq).request.keep_kv && reason != Finish::kFailed);
  report(job, reason);
  max_active_ = SIZE_MAX;
}

void Scheduler::report(Job& job, Finish reason) {
  job.outcome.finish = reason;
  job.outcome.kv_bytes = *job.kv_bytes;
  --unfinished_;
  job.events->push(std::move(job.outcome));
}

Scheduler::Job Scheduler::release(SeqId seq, bool keep_kv) {
  Job job = std::move(active_.extract(seq).mapped());
  if (job.helper) job.helper->worker->close(seq);
  retire(decode_, seq, job, keep_kv);
  return job;
}

// What is kept goes under a new id. That drops the steps that are still queued for the old one, and
// frees the memory past the kept positions.
void Scheduler::retire(Lane& lane, SeqId seq, const Job& job, bool keep_kv) {
  const int kept = keep_kv ? std::min(job.confirmed, lane.cache.longest_entry()) : 0;
  if (kept > 0) {
    const SeqId entry = next_seq_++;
    lane.worker->open(entry, Prefix{seq, kept});
    for (const SeqId old : lane.cache.insert(entry, std::span(job.tokens).first(kept))) {
      lane.worker->close(old);
    }
  }
  lane.worker->close(seq);
}

bool Scheduler::drop_cache(Lane& lane) {
  const std::vector<SeqId> dropped = lane.cache.clear();
  for (const SeqId seq : dropped) lane.worker->close(seq);
  return !dropped.empty();
}

}  // namespace pd
