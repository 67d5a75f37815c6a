#include "scheduler/scheduler.h"

#include <algorithm>

#include "base/error.h"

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

Scheduler::Scheduler(int layers, std::unique_ptr<Worker> decode, std::unique_ptr<Worker> prefill)
    : layers_(layers),
      decode_{std::move(decode)},
      prefill_{std::move(prefill)},
      thread_([this] { serve(); }) {}

Scheduler::~Scheduler() {
  inbox_.push(nullptr);
  thread_.join();
  // Each worker may hold a sink into the other, so both stop before either is destroyed.
  if (prefill_.worker) prefill_.worker->stop();
  decode_.worker->stop();
}

Scheduler::Events Scheduler::submit(Request request) {
  check_prompt_length(request.prompt.size(), context());
  const int length = length_of(request.prompt);
  if (request.max_tokens < 1) fail<UsageError>("ask for at least one token");
  check_sampling(request.sampling);

  Job job = {.events = std::make_shared<Channel<Event>>(),
             .tokens = request.prompt,
             .limit = length + std::clamp(context() - length, 1, request.max_tokens),
             .arrived = Clock::now(),
             .kv_bytes = std::make_shared<std::atomic<std::size_t>>(0)};
  job.request = std::move(request);
  Events events = job.events;
  inbox_.push([this, next = std::move(job)]() mutable { waiting_.push_back(std::move(next)); });
  return events;
}

void Scheduler::cancel(const Events& events) {
  inbox_.push([this, events] {
    if (std::erase_if(waiting_, [&](const Job& job) { return job.events == events; }) > 0) {
      events->push(Outcome{.finish = Finish::kCancelled});
    }
    for (const auto& [seq, job] : active_) {
      if (job.events == events) return finish(seq, Finish::kCancelled);
    }
  });
}

void Scheduler::serve() {
  while (true) {
    // Take in all that has happened before planning, so that requests batch.
    for (std::optional message = inbox_.pop(); message; message = inbox_.pop_within({})) {
      if (*message) {
        (*message)();
        continue;
      }
      for (const Job& job : waiting_) job.events->push(Outcome{.finish = Finish::kCancelled});
      while (!active_.empty()) finish(active_.begin()->first, Finish::kCancelled);
      return;
    }
    admit();
    for (Lane* lane : {&decode_, &prefill_}) {
      while (lane->worker && lane->steps_in_flight < Runner::kMaxStepsInFlight &&
             send_step(*lane)) {
        ++lane->steps_in_flight;
      }
    }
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
  const std::size_t batch = decode_.worker->capacity().step_outputs;
  while (!waiting_.empty() && active_.size() < std::min(max_active_, batch)) {
    for (auto& [seq, job] : active_) job.alone = false;
    const SeqId seq = next_seq_++;
    Job& job = active_[seq] = std::move(waiting_.front());
    waiting_.pop_front();
    job.alone = active_.size() == 1;
    start(seq, job);
  }
}

// The decode runner always runs the last token itself, so that it is the only one that samples.
void Scheduler::start(SeqId seq, Job& job) {
  Worker& decode = *decode_.worker;
  const std::span<const Token> tokens = job.tokens;
  const int last = length_of(job.tokens) - 1;
  const std::optional<Prefix> cached = decode_.cache.find(tokens.first(last));
  decode.open(seq, cached);
  decode.reserve(seq, last + 1);
  job.outcome.plan.clear();
  job.submitted = cached ? cached->length : 0;
  confirm(job, "cache", {0, job.submitted});

  job.split_end = prefill_.worker ? std::min(last, prefill_.worker->capacity().context) : 0;
  if (job.split_end <= job.confirmed) {
    job.split_end = 0;
    job.lane = &decode_;
    return;
  }
  // The prefill runner needs the cached prefix too. What it lacks, such as the last answer in a
  // conversation, it gets from the decode runner.
  const std::optional<Prefix> held = prefill_.cache.find(tokens.first(job.confirmed));
  prefill_.worker->open(seq, held);
  decode.export_kv(seq, {held ? held->length : 0, job.confirmed}, sink_into(prefill_, seq, job));
  job.lane = nullptr;
  decode.sync(seq, job.confirmed, here<ItemResult>([this, seq](const ItemResult& reserved) {
                if (!find(seq)) return;
                if (!reserved.ok()) return on_decode_failure(seq, reserved);
                find(seq)->lane = &prefill_;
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
  std::ranges::stable_partition(queue, [](const auto& entry) {
    return entry.second->submitted >= length_of(entry.second->tokens) - 1;
  });
  for (const auto& [seq, job] : queue) {
    std::optional<Item> item = next_item(seq, *job, room);
    if (!item) continue;
    room -= item->size();
    job->submitted = item->end();
    sent.push_back({seq, {item->start, item->end()}});
    step.items.push_back(std::move(*item));
  }
  if (sent.empty()) return false;

  const auto done = [this, sent,
                     prefills = &lane == &prefill_](const std::vector<ItemResult>& results) {
    if (prefills) return on_prefilled(sent, results);
    --decode_.steps_in_flight;
    for (std::size_t i = 0; i < sent.size(); ++i) on_decoded(sent[i], results[i]);
  };
  lane.worker->submit(std::move(step), here<std::vector<ItemResult>>(done));
  return true;
}

std::optional<Item> Scheduler::next_item(SeqId seq, Job& job, int room) {
  const int known = length_of(job.tokens);
  // One position beyond the known tokens is the sample still on its way.
  const int end = job.lane == &prefill_   ? job.split_end
                  : job.submitted < known ? known
                                          : std::min(known + 1, job.limit - 1);
  const int count = std::min(end - job.submitted, room);
  if (count <= 0) return std::nullopt;

  Item item = {.seq = seq, .start = job.submitted};
  const auto first = job.tokens.begin() + item.start;
  if (item.start < known) item.tokens.assign(first, first + count);
  if (job.lane == &prefill_) {
    item.tee = sink_into(decode_, seq, job);
  } else if (item.end() >= known) {
    item.outputs = 1;
    item.sampling = job.request.sampling;
    if (item.sampling.repeat_penalty != 1) item.history.assign(job.tokens.begin(), first);
    item.want_logits = job.request.logprobs > 0;
  }
  return item;
}

// A prefill step stays in flight until its KV has landed. That bounds the bytes queued between the
// runners at two steps' worth.
void Scheduler::on_prefilled(const std::vector<Sent>& sent,
                             const std::vector<ItemResult>& results) {
  const auto landing = std::make_shared<std::size_t>(sent.size());
  for (std::size_t i = 0; i < sent.size(); ++i) {
    const auto landed = [this, landing, part = sent[i], computed = results[i],
                         time = Clock::now()](const ItemResult& received) {
      if (--*landing == 0) --prefill_.steps_in_flight;
      on_landed(part, computed.ok() ? received : computed, time);
    };
    decode_.worker->sync(sent[i].seq, sent[i].tokens.end, here<ItemResult>(landed));
  }
}

void Scheduler::on_landed(Sent sent, const ItemResult& result, Clock::time_point prefilled) {
  Job* job = find(sent.seq);
  if (!job) return;
  if (result.status == ItemResult::Status::kOutOfMemory) drop_cache(prefill_);
  if (!result.ok()) return abandon_split(sent.seq, result.error);
  confirm(*job, prefill_.worker->name(), sent.tokens);
  if (job->confirmed < job->split_end) return;

  if (job->tokens.size() == job->request.prompt.size()) {
    job->outcome.prefill_ms = milliseconds(prefilled - job->arrived);
    job->outcome.handoff_ms = milliseconds(Clock::now() - prefilled);
  }
  retire(prefill_, sent.seq, *job, job->request.keep_kv);
  job->split_end = 0;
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
  if (request.logprobs > 0) token.top = top_logprobs(result.logits, request.logprobs);
  if (job->outcome.prefill_ms == 0)
    job->outcome.prefill_ms = milliseconds(token.time - job->arrived);
  job->tokens.push_back(token.id);
  job->events->push(std::move(token));
  if (std::ranges::count(request.eos, job->tokens.back()) > 0) {
    finish(sent.seq, Finish::kStop);
  } else if (length_of(job->tokens) == job->limit) {
    finish(sent.seq, Finish::kLength);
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
                                          prefill_.worker->name(), reason, decode_.worker->name(),
                                          job.confirmed));
  job.submitted = job.confirmed;
  job.split_end = 0;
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
  job.outcome.finish = reason;
  job.outcome.kv_bytes = *job.kv_bytes;
  job.events->push(std::move(job.outcome));
  max_active_ = SIZE_MAX;
}

Scheduler::Job Scheduler::release(SeqId seq, bool keep_kv) {
  Job job = std::move(active_.extract(seq).mapped());
  if (job.split_end > 0) prefill_.worker->close(seq);
  retire(decode_, seq, job, keep_kv);
  return job;
}

void Scheduler::retire(Lane& lane, SeqId seq, const Job& job, bool keep_kv) {
  if (!keep_kv || job.confirmed == 0) return lane.worker->close(seq);
  for (const SeqId old : lane.cache.insert(seq, std::span(job.tokens).first(job.confirmed))) {
    lane.worker->close(old);
  }
}

bool Scheduler::drop_cache(Lane& lane) {
  const std::vector<SeqId> dropped = lane.cache.clear();
  for (const SeqId seq : dropped) lane.worker->close(seq);
  return !dropped.empty();
}

}  // namespace pd
