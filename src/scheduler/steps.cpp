// The half of the scheduler that makes steps for the runners, and takes in their results.

#include <algorithm>
#include <utility>

#include "scheduler/scheduler.h"
#include "scheduler/steering.h"

namespace pd {
namespace {

// What the decode runner may take next. One position beyond the known tokens is the sample still on
// its way, and not every request can go on without seeing that.
Range next_on_decoder(const Job& job, int room) {
  const int end = job.submitted < job.known() || edits_follow_answer(job.request)
                      ? job.known()
                      : std::min(job.known() + 1, job.limit - 1);
  return {job.submitted, std::min(end, job.submitted + room)};
}

}  // namespace

// Returns false if the lane has nothing to do. Prompts that go layer by layer take turns with the
// rest, and a turn is a quarter of the layers.
bool Scheduler::send_step(Lane& lane) {
  return (4 * lane.layers_in_a_row < layers_ && send_layer_step(lane)) || send_whole_step(lane) ||
         send_layer_step(lane);
}

bool Scheduler::send_whole_step(Lane& lane) {
  std::vector<std::pair<SeqId, Job*>> queue;
  for (auto& [seq, job] : active_) {
    const bool is_next = job.parts.empty() ? &lane == &decode_ : !job.by_layer && job.part_on(lane);
    if (job.has_room && is_next) queue.emplace_back(seq, &job);
  }
  // Answers come first; prompts share what room is left, in order of arrival. Each answer waits for
  // the whole step, so beside answers the prompts get less.
  const auto prompts = std::ranges::stable_partition(
      queue, [](const auto& entry) { return entry.second->is_answering(); });
  const auto answers = static_cast<int>(queue.size() - prompts.size());
  int room = lane.worker->capacity().step_tokens;
  if (answers > 0) room = std::min(room, answers + ceil_div(room, 4));

  std::vector<Sent> sent;
  for (const auto& [seq, job] : queue) {
    const Range tokens = job->parts.empty() ? next_on_decoder(*job, room)
                                            : job->parts.front().sweep.next_chunk(room);
    if (tokens.empty()) continue;
    room -= tokens.size();
    job->submitted = std::max(job->submitted, tokens.end);
    sent.push_back({seq, {tokens, {0, layers_}}});
    // Another machine batches for itself, and here each prompt would wait for the slowest.
    if (!lane.worker->capacity().holds_kv) break;
  }
  if (sent.empty()) return false;
  lane.layers_in_a_row = 0;
  submit_step(lane, sent);
  return true;
}

bool Scheduler::send_layer_step(Lane& lane) {
  for (auto& [seq, job] : active_) {
    Part* part = job.has_room && job.by_layer ? job.part_on(lane) : nullptr;
    if (!part) continue;
    // The part before may yet fail, so the last layers wait until it is confirmed.
    const int ready = part == &job.parts.front()
                          ? layers_
                          : std::min(part->layers_received, part->sweep.last_group());
    if (const std::optional<Sweep::Piece> piece = part->sweep.next_by_layer(ready)) {
      lane.layers_in_a_row = std::min(lane.layers_in_a_row + piece->layers.size(), layers_);
      submit_step(lane, {{seq, *piece}});
      return true;
    }
  }
  return false;
}

Item Scheduler::make_item(const Sent& sent, Job& job, const Lane& lane) {
  const auto [tokens, layers] = sent.piece;
  const auto first = job.tokens.begin() + tokens.begin;
  Item item = {.seq = sent.seq, .start = tokens.begin};
  if (tokens.begin < job.known()) item.tokens.assign(first, first + tokens.size());
  item.tee = tee_for(sent.seq, job, lane);
  if (!lane.worker->capacity().holds_kv) {
    item.history.assign(job.tokens.begin(), first);
    item.by_layer = job.by_layer;
    if (job.request.handover) item.ticket = job.request.handover->ticket;
    job.request.handover.reset();
  } else if (tokens.end >= job.known() && layers.end == layers_) {
    item.outputs = 1;
    item.sampling = job.request.sampling;
    if (item.sampling.repeat_penalty != 1) item.history.assign(job.tokens.begin(), first);
    item.edits = job.edits;
    item.want_logits = job.request.logprobs > 0;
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
    sinks.emplace_back([tell, end = job.parts.front().sweep.tokens().end](const KvSlab& slab) {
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
  for (std::size_t i = 0; i < sent.size(); ++i) {
    const SeqId seq = sent[i].seq;
    const auto [tokens, layers] = sent[i].piece;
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
    if (result.items[i].far) job->times.far = result.items[i].far;

    if (!result.items[i].ok()) {
      on_fault(lane, seq, result.items[i]);
    } else if (layers.end < layers_) {
      continue;
    } else if (&lane == &decode_) {
      on_landed(lane, sent[i], result.time.end);
      if (!result.items[i].tokens.empty()) on_token(seq, *job, result.items[i]);
    } else {
      ++*landing;
      const auto received = [this, &lane, landed, one = sent[i],
                             time = result.time.end](const ItemResult& state) {
        landed();
        if (!find(one.seq)) return;
        state.ok() ? on_landed(lane, one, time) : on_fault(lane, one.seq, state);
      };
      decode_.worker->sync(seq, tokens.end, here<ItemResult>(received));
    }
  }
  landed();
}

// The decode runner also fails when it is handed bad KV, so it gets a try without the others.
void Scheduler::on_fault(Lane& lane, SeqId seq, const ItemResult& result) {
  const bool out_of_memory = result.status == ItemResult::Status::kOutOfMemory;
  if (&lane != &decode_) {
    if (out_of_memory) drop_cache(lane);
    return replan(seq, lane, result.error);
  }
  for (const Part& part : active_.at(seq).parts) {
    if (part.lane != &decode_ && !out_of_memory) return replan(seq, *part.lane, result.error);
  }
  on_decode_failure(seq, result);
}

void Scheduler::on_landed(Lane& lane, const Sent& sent, Clock::time_point prefilled) {
  Job& job = active_.at(sent.seq);
  job.confirm(lane.name(), sent.piece.tokens);
  if (job.parts.empty() || job.confirmed < job.parts.front().sweep.tokens().end) return;
  job.parts.pop_front();
  if (&lane != &decode_) retire(lane, sent.seq, job, job.request.keep_kv);
  if (job.known() == job.prompt_length()) {
    job.outcome.prefill_ms = milliseconds(prefilled - job.arrived);
    job.outcome.handoff_ms = &lane == &decode_ ? 0 : milliseconds(Clock::now() - prefilled);
  }
}

void Scheduler::on_token(SeqId seq, Job& job, const ItemResult& result) {
  const Request& request = job.request;
  OutputToken token = {.id = result.tokens.back(), .time = Clock::now()};
  if (request.logprobs > 0) {
    token.top = top_logprobs(result.logits, request.logprobs);
    const TokenLogprob best = token.top.front();
    token.logprob = best.logprob + result.logits[token.id] - result.logits[best.id];
  }
  const bool first = job.known() == job.prompt_length();
  if (job.outcome.prefill_ms == 0) job.outcome.prefill_ms = milliseconds(token.time - job.arrived);
  job.tokens.push_back(token.id);
  job.events->push(std::move(token));
  if (first) learn_from(job);
  if (std::ranges::count(request.eos, job.tokens.back()) > 0) {
    finish(seq, Finish::kStop);
  } else if (job.known() == job.limit) {
    finish(seq, Finish::kLength);
  } else if (edits_follow_answer(request)) {
    try {
      job.edits = edits_for(request, std::span(job.tokens).subspan(request.prompt.size()));
    } catch (const std::exception& error) {
      on_decode_failure(seq, ItemResult::failure(error.what()));
    }
  }
}

void Scheduler::learn_from(Job& job) {
  const auto measured = [&](planner::Share share) {
    return job.situation.devices[share.device].measured;
  };
  if (std::ranges::all_of(job.plan.shares, measured)) {
    job.outcome.predicted_ms = job.plan.first_token_ms;
  }
  if (!job.alone || !job.outcome.notes.empty()) return;
  job.times.import_ms = job.timeline->import_ms(decode_.name());
  job.times.first_token_ms = milliseconds(Clock::now() - job.planned);
  planner_.learn(job.situation, job.plan, job.times);
}

}  // namespace pd
