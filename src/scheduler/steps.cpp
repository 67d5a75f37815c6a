// The part of the scheduler that makes steps for the runners, and takes in their results.

#include <algorithm>
#include <utility>

#include "scheduler/scheduler.h"

namespace pd {
namespace {

using namespace std::chrono_literals;

// Most masks take microseconds. Waiting this long for them keeps their requests in one batch.
constexpr auto kEditsPatience = 2ms;
constexpr auto kMostWatched = 10ms;  // in a longer step, waking up is no matter

// `logits` are those that the token was, or might have been, drawn from.
OutputToken reported(Token id, std::span<const float> logits, const Request& request) {
  OutputToken token = {.id = id, .time = Clock::now()};
  if (request.on_logits) request.on_logits(logits);
  if (request.logprobs == 0) return token;
  token.top = top_logprobs(logits, request.logprobs);
  const TokenLogprob best = token.top.front();
  token.logprob = best.logprob + (logits[id] - logits[best.id]);
  return token;
}

std::string failure_of(const std::function<void()>& action) {
  try {
    action();
    return "";
  } catch (const std::exception& error) {
    return error.what();
  }
}

}  // namespace

Item Scheduler::make_item(const Sent& sent, Job& job, const Lane& lane) {
  const auto [tokens, layers] = sent.piece;
  const auto first = job.tokens.begin() + tokens.begin;
  Item item = {.seq = sent.seq, .start = tokens.begin};
  if (tokens.begin < job.known()) item.tokens.assign(first, first + tokens.size() - sent.draft);
  item.draft = sent.draft;
  for (const Guess guess : std::span(job.drafting.draft).first(sent.draft))
    item.tokens.push_back(guess.token);
  if (sent.draft > 0 && !job.drafting.edits.empty()) {
    item.draft_edits = std::move(job.drafting.edits);
    item.draft_edits.resize(sent.draft);
  }
  item.by_layer = job.by_layer && !job.parts.empty();
  item.tee = tee_for(sent.seq, job, lane);
  if (item.tee) item.tee_stops = job.stops;
  if (!lane.worker->capacity().holds_kv) {
    item.history.assign(job.tokens.begin(), first);
    item.cache_salt = job.request.cache_salt;
    if (job.request.handover) item.ticket = job.request.handover->ticket;
    job.request.handover.reset();
  } else if ((tokens.end >= job.known() || job.is_scoring()) && layers.end == layers_) {
    item.outputs = job.is_scoring() ? tokens.size() : 1 + sent.draft;
    item.sampling = job.request.sampling;
    if (item.sampling.repeat_penalty != 1) item.history.assign(job.tokens.begin(), first);
    item.edits = job.edits;
    item.want_logits = job.request.logprobs > 0 || job.request.on_logits;
    item.want_hidden = drafters_.model && drafters_.model->wants_hidden() && may_draft(job);
  }
  return item;
}

// A slab goes to all who need it before the runner that follows may build on it. That keeps each
// layer's positions in order everywhere.
KvSink Scheduler::tee_for(SeqId seq, const Job& job, const Lane& lane) {
  std::vector<KvSink> sinks;
  if (job.request.tee) sinks.push_back(job.request.tee);
  if (&lane != &decode_) sinks.push_back(sink_into(decode_, seq, job));
  if (job.parts.size() > 1 && job.parts.front().lane == &lane) {
    const Lane& follower = *job.parts.back().lane;
    if (&follower != &decode_) sinks.push_back(sink_into(follower, seq, job));
    const auto tell = here<int>([this, seq](int layers) {
      if (Job* still = find(seq); still && !still->parts.empty()) {
        still->parts.back().layers_received = layers;
      }
    });
    sinks.emplace_back([tell, end = job.parts.front().chunks.tokens().end](const KvSlab& slab) {
      if (slab.tokens.end == end) tell(slab.layer + 1);
    });
  }
  if (sinks.empty()) return nullptr;
  return [all = std::move(sinks)](const KvSlab& slab) {
    for (const KvSink& sink : all) sink(slab);
  };
}

// Slabs go straight from one worker to the other.
KvSink Scheduler::sink_into(const Lane& lane, SeqId seq, const Job& job) {
  return [worker = lane.worker.get(), seq, timeline = job.timeline](KvSlab slab) {
    Span span = {
        worker->name(), slab.tokens, {slab.layer, slab.layer + 1}, {Clock::now()}, slab.bytes()};
    worker->import_kv(seq, std::move(slab), [timeline, span](Interval import) mutable {
      if (span.kv_bytes == 0) return;  // it would pass for a step
      span.time.end = import.end;
      span.import_ms = milliseconds(import.end - import.begin);
      timeline->add(std::move(span));
    });
  };
}

void Scheduler::submit_step(Lane& lane, const std::vector<Sent>& sent) {
  Step step = {.layers = sent.front().piece.layers};
  for (const Sent& one : sent) {
    step.items.push_back(make_item(one, active_.at(one.seq), lane));
    if (step.layers.begin == 0) computed_tokens_ += one.piece.tokens.size();
  }
  const Capacity::Drafts& drafts = lane.worker->capacity().drafts;
  if (drafts.is_urgent && std::ranges::any_of(sent, &Sent::draft))
    watch_until_ = Clock::now() + kMostWatched;
  ++lane.steps_in_flight;
  lane.worker->submit(std::move(step),
                      here<Worker::StepResult>([this, &lane, sent](const auto& result) {
                        on_step(lane, sent, result);
                      }));
}

void Scheduler::on_step(Lane& lane, const std::vector<Sent>& sent,
                        const Worker::StepResult& result) {
  // A step stays in flight until its KV has landed, which bounds the bytes queued between runners.
  const auto landing = std::make_shared<int>(1);
  const auto landed = [&lane, landing] { lane.steps_in_flight -= --*landing == 0 ? 1 : 0; };
  const std::string stale = failure_of(check_weights_);
  time_step(lane, sent, result.time);
  for (std::size_t i = 0; i < sent.size(); ++i) {
    const SeqId seq = sent[i].seq;
    const auto [tokens, layers] = sent[i].piece;
    if (const auto ended = ending_.extract(seq)) {
      if (stale.empty() && result.items[i].ok()) ended.mapped().confirmed = tokens.end;
      if (stale.empty()) save(seq, ended.mapped());
      retire(decode_, seq, ended.mapped(), stale.empty());
    }
    Job* job = find(seq);
    if (!job) continue;
    if (tokens.begin < job->prompt_length() || job->request.times_answer) {
      job->timeline->add({lane.name(), tokens, layers, result.time});
    }
    for (std::size_t share = 0; share < job->times.busy_ms.size(); ++share) {
      const Range planned = job->plan.shares[share].tokens;
      if (planned.begin <= tokens.begin && tokens.begin < planned.end) {
        job->times.busy_ms[share] += milliseconds(result.time.end - result.time.begin);
      }
    }
    if (result.items[i].remote) job->times.remote = result.items[i].remote;

    if (!stale.empty()) {
      finish(seq, Finish::kFailed, stale);
    } else if (!result.items[i].ok()) {
      sent[i].draft > 0 ? on_draft_fault(sent[i], result.items[i])
                        : on_fault(lane, sent[i], result.items[i]);
    } else if (layers.end < layers_) {
      continue;
    } else if (&lane == &decode_) {
      on_landed(lane, sent[i], result.time.end);
      if (!result.items[i].tokens.empty()) on_outputs(sent[i], *job, result.items[i]);
    } else {
      ++*landing;
      const auto received = [this, &lane, landed, one = sent[i],
                             time = result.time.end](const ItemResult& state) {
        landed();
        if (!find(one.seq)) return;
        if (state.status == ItemResult::Status::kOutOfMemory) {
          return on_decode_failure(one.seq, state);
        }
        state.ok() ? on_landed(lane, one, time) : on_fault(lane, one, state);
      };
      decode_.worker->sync(seq, tokens.end, here<ItemResult>(received));
    }
  }
  landed();
}

void Scheduler::time_step(Lane& lane, const std::vector<Sent>& sent, Interval time) {
  int tokens = 0;
  bool only_answers = &lane == &decode_;
  for (const Sent& one : sent) {
    tokens += one.piece.tokens.size();
    const Job* job = find(one.seq);
    only_answers &= job && job->has_answered() && one.piece.tokens.size() == 1 + one.draft;
  }
  if (only_answers) step_times_.add(tokens, milliseconds(time.end - time.begin));
  const int most = lane.worker->capacity().step_tokens;
  if (tokens <= most / 2) return;
  const double share = 1.0 * tokens / most * sent.front().piece.layers.size() / layers_;
  lane.full_step_ms = milliseconds(time.end - time.begin) / share;
}

// The decode runner also fails when it is handed bad KV, so it gets a try without the others.
void Scheduler::on_fault(Lane& lane, const Sent& sent, const ItemResult& result) {
  const SeqId seq = sent.seq;
  const bool out_of_memory = result.status == ItemResult::Status::kOutOfMemory;
  if (&lane != &decode_) {
    if (out_of_memory && evict_and_retry(seq, lane)) return;
    return replan(seq, lane, result.error);
  }
  Job& job = active_.at(seq);
  for (const Part& part : job.parts) {
    if (part.lane != &decode_ && !out_of_memory) return replan(seq, *part.lane, result.error);
  }
  // No layer has moved, and the steps behind this one will fail for starting too late.
  if (out_of_memory && job.parts.empty() && sent.piece.layers.begin == 0) {
    job.submitted = job.confirmed;
  }
  on_decode_failure(seq, result);
}

void Scheduler::on_landed(Lane& lane, const Sent& sent, Clock::time_point prefilled) {
  Job& job = active_.at(sent.seq);
  job.confirm(lane.name(), sent.piece.tokens);
  if (job.request.on_prefill && !job.has_answered()) job.request.on_prefill(job.confirmed);
  if (job.parts.empty() || job.confirmed < job.parts.front().chunks.tokens().end) return;
  job.parts.pop_front();
  if (&lane != &decode_) retire(lane, sent.seq, job, job.request.keep_kv);
  if (!job.has_answered()) {
    job.outcome.prefill_ms = milliseconds(prefilled - job.arrived);
    job.outcome.handoff_ms = &lane == &decode_ ? 0 : milliseconds(Clock::now() - prefilled);
  }
}

void Scheduler::on_outputs(const Sent& sent, Job& job, const ItemResult& result) {
  const int outputs = static_cast<int>(result.tokens.size());
  const auto row = [&](const std::vector<float>& all, int output) {
    return std::span(all).subspan(all.size() / outputs * output, all.size() / outputs);
  };
  const int kept = check_draft(sent, job, result.tokens);
  job.confirmed -= outputs - kept;
  const int known = job.known();
  for (int output = 0; output < kept; ++output) {
    const int position = sent.piece.tokens.end - outputs + output;
    if (position + 1 == job.known()) {
      add_token(job, reported(result.tokens[output], row(result.logits, output), job.request));
      follow_token(job, row(result.hidden, output));
    } else if (position == job.scored) {
      OutputToken token =
          reported(job.tokens[++job.scored], row(result.logits, output), job.request);
      token.in_prompt = true;
      job.events->push(std::move(token));
    }
  }
  if (job.known() > known) on_tokens(sent.seq, job, job.known() - known);
}

void Scheduler::add_token(Job& job, OutputToken token) {
  const bool first = !job.has_answered();
  if (job.outcome.prefill_ms == 0) job.outcome.prefill_ms = milliseconds(token.time - job.arrived);
  job.tokens.push_back(token.id);
  job.events->push(std::move(token));
  if (first) learn_from(job);
}

// Only the last of them can end the answer.
void Scheduler::on_tokens(SeqId seq, Job& job, int count) {
  if (std::ranges::count(job.request.eos, job.tokens.back()) > 0) {
    finish(seq, Finish::kStop);
  } else if (job.known() == job.limit) {
    finish(seq, Finish::kLength);
  } else if (job.editor->follows_answer()) {
    ask_for_edits(seq, job, count);
  } else {
    consider_draft(job);
  }
}

// A mask can take long, so another thread makes it, and only its own request waits.
void Scheduler::ask_for_edits(SeqId seq, Job& job, int count) {
  const auto make = [this, events = job.events, editor = job.editor,
                     tokens = std::vector(job.tokens.end() - count, job.tokens.end())] {
    LogitEdits edits;
    std::vector<Token> forced;
    const std::string error = failure_of([&] {
      for (const Token token : tokens) editor->accept(token);
      edits = editor->edits();
      if (drafters_.forced) forced = editor->forced();
    });
    inbox_.push([this, events, error, forced, made = std::move(edits)]() mutable {
      if (!error.empty()) return end(events, Finish::kFailed, error);
      if (Job* still = find(events)) {
        still->edits = std::move(made);
        still->awaits_edits = false;
        still->drafting.forced = forced;
        consider_draft(*still);
      }
    });
  };
  job.awaits_edits = true;
  asked_for_edits_ = Clock::now();
  const std::string error = failure_of([&] { job.request.guide ? background_.run(make) : make(); });
  if (!error.empty()) finish(seq, Finish::kFailed, error);
}

std::chrono::microseconds Scheduler::patience_for_edits() const {
  const auto left = std::chrono::ceil<std::chrono::microseconds>(asked_for_edits_ + kEditsPatience -
                                                                 Clock::now());
  const auto awaits = [](const auto& entry) { return entry.second.awaits_edits; };
  return left > 0us && std::ranges::any_of(active_, awaits) ? left : 0us;
}

void Scheduler::learn_from(Job& job) {
  const auto measured = [&](planner::Share share) {
    return job.situation.devices[share.device].measured;
  };
  if (std::ranges::all_of(job.plan.shares, measured)) {
    job.outcome.predicted_ms = job.plan.first_token_ms;
  }
  if (!job.alone || !job.outcome.notes.empty() || job.request.scores_prompt) return;
  job.times.import_ms = job.timeline->import_ms(decode_.name());
  job.times.first_token_ms = milliseconds(Clock::now() - job.planned);
  planner_.learn(job.situation, job.plan, job.times);
}

}  // namespace pd
