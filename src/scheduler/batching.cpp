// The part of the scheduler that chooses what goes into each runner's next step.

#include <algorithm>
#include <utility>

#include "scheduler/scheduler.h"

namespace pd {
namespace {

constexpr int kMaxSlices = 8;
constexpr double kSliceMs = 100;      // so long that cutting a step costs a GPU nothing
constexpr int kMaxScoredAtOnce = 32;  // each costs the scheduler's thread a pass over its logits

// What the decode runner may take next. One position beyond the known tokens is the sample still on
// its way, and not every request can go on without seeing that.
Range next_on_decoder(const Job& job, int room) {
  if (job.awaits_edits) return {};
  const int end =
      job.submitted < job.known() || job.editor->follows_answer() || job.drafting.due_at > 0
          ? job.known()
          : std::min(job.known() + 1, job.limit - 1);
  return {job.submitted, std::min(end, job.submitted + room)};
}

int tokens_left(const Job& job) {
  return job.parts.empty() ? next_on_decoder(job, job.limit).size()
                           : job.parts.front().chunks.tokens_left();
}

// How many layers of a long prompt's step go at once, so that a new request soon gets a turn.
int slice_layers(const Lane& lane, int layers) {
  const int slices =
      lane.on_host
          ? kMaxSlices
          : static_cast<int>(std::clamp(lane.full_step_ms / kSliceMs, 1.0, 1.0 * kMaxSlices));
  return round_up(ceil_div(layers, slices), lane.worker->capacity().layer_group);
}

}  // namespace

// Returns false if the lane has nothing to do. The slices of a step take turns with whole steps. So
// do prompts that go layer by layer, whose turn is a quarter of the layers.
bool Scheduler::send_step(Lane& lane) {
  std::erase_if(lane.sliced, [&](const Sent& one) { return !find(one.seq); });
  const bool layers_first = 4 * lane.layers_in_a_row < layers_;
  return (lane.slice_is_due && send_slice(lane)) || (layers_first && send_layer_step(lane)) ||
         send_whole_step(lane) || send_slice(lane) || send_layer_step(lane);
}

// Answers come first, and then prompts, from the group that has the least to read on.
std::vector<Scheduler::Candidate> Scheduler::candidates(const Lane& lane) {
  const int step_tokens = lane.worker->capacity().step_tokens;
  std::vector<Candidate> all;
  for (auto& [seq, job] : active_) {
    const bool is_next = job.parts.empty() ? &lane == &decode_ : !job.by_layer && job.part_on(lane);
    if (!job.has_room || !is_next) continue;
    const int left = tokens_left(job);
    // Between slices, only what can be finished goes.
    const bool must_wait = !lane.sliced.empty() &&
                           (left > step_tokens || std::ranges::count(lane.sliced, seq, &Sent::seq));
    if (!must_wait && (left > 0 || job.is_answering())) {
      all.push_back({seq, &job, job.is_answering() ? 0 : left});
    }
  }
  std::map<Job::Group, std::int64_t> left_in_group;
  for (const Candidate& one : all) {
    if (one.prompt_left > 0) left_in_group[one.job->group()] += one.prompt_left;
  }
  std::ranges::stable_sort(all, {}, [&](const Candidate& one) {
    return one.prompt_left == 0 ? 0 : left_in_group[one.job->group()];
  });
  return all;
}

bool Scheduler::send_whole_step(Lane& lane) {
  if (&lane == &decode_ && !drafts_are_ready()) return false;
  const Capacity& capacity = lane.worker->capacity();
  std::vector<Candidate> queue = candidates(lane);
  // Another machine batches for itself, and here each prompt would wait for the slowest.
  if (!capacity.holds_kv && queue.size() > 1) queue.resize(1);
  const auto answers = static_cast<int>(std::ranges::count(queue, 0, &Candidate::prompt_left));
  const auto prompts = std::span(queue).subspan(answers);

  // Whoever gets a token waits for the whole step, so beside them the prompts get less.
  const int quarter = (capacity.step_tokens - 1) / 4 + 1;
  int room = answers > 0 ? std::min(capacity.step_tokens, answers + quarter) : capacity.step_tokens;
  int most_unfinished = room;
  // The oldest prompt always gets a share, so that shorter ones cannot starve it.
  const auto oldest = std::ranges::min_element(prompts, {}, &Candidate::seq);
  int set_aside = oldest == prompts.begin() ? 0 : (room - answers) / 4;
  int spare_outputs = std::max(capacity.step_outputs - static_cast<int>(queue.size()), 0);
  int spare_tokens = capacity.step_tokens - (prompts.empty() ? answers : room);

  std::vector<Sent> sent;
  bool from_long_prompt = false;
  for (const auto& [seq, job, prompt_left] : queue) {
    if (set_aside > 0 && seq == oldest->seq) set_aside = 0;
    int share = prompt_left > 0 ? room - set_aside : room;
    if (prompt_left > share) share = std::min(share, most_unfinished);
    if (job->is_scoring()) share = std::min(share, 1 + spare_outputs);
    if (job->is_scoring() && job->request.logprobs > 0) share = std::min(share, kMaxScoredAtOnce);
    Range tokens = job->parts.empty() ? next_on_decoder(*job, share)
                                      : job->parts.front().chunks.next_chunk(share);
    if (tokens.empty()) continue;
    if (job->parts.empty() && retention_.is_recurrent()) {
      tokens.end = chunk_end(tokens.begin, tokens.end, job->stops);
    }
    if (job->is_answering() && tokens.begin >= job->prompt_length()) {
      roll_checkpoints(seq, *job, tokens.begin);
    }
    if (job->is_scoring()) spare_outputs -= tokens.size() - 1;
    if (tokens.size() == prompt_left) most_unfinished = quarter;
    from_long_prompt |=
        tokens.size() > capacity.step_tokens / 2 && job->known() / 2 > capacity.step_tokens;
    room -= tokens.size();
    // Guesses come on top of the room, but not of the step's limits.
    const int draft =
        std::min({std::exchange(job->drafting.length, 0), spare_outputs, spare_tokens});
    spare_outputs -= draft;
    spare_tokens -= draft;
    tokens.end += draft;
    job->submitted = std::max(job->submitted, tokens.end);
    sent.push_back({seq, {tokens, {0, layers_}}, draft});
  }
  if (sent.empty()) return false;
  lane.layers_in_a_row = 0;
  lane.slice_is_due = true;
  if (from_long_prompt && answers == 0 && lane.sliced.empty()) {
    for (Sent& one : sent) one.piece.layers = {};
    lane.sliced = std::move(sent);
    return send_slice(lane);
  }
  submit_step(lane, sent);
  return true;
}

bool Scheduler::send_slice(Lane& lane) {
  if (lane.sliced.empty()) return false;
  const int first = lane.sliced.front().piece.layers.end;
  const Range layers = {first, std::min(first + slice_layers(lane, layers_), layers_)};
  for (Sent& one : lane.sliced) one.piece.layers = layers;
  submit_step(lane, lane.sliced);
  if (layers.end == layers_) lane.sliced.clear();
  lane.slice_is_due = false;
  return true;
}

bool Scheduler::send_layer_step(Lane& lane) {
  std::vector<Candidate> queue;
  for (auto& [seq, job] : active_) {
    const Part* part = job.has_room && job.by_layer ? job.part_on(lane) : nullptr;
    if (!part) continue;
    // Such a runner has room for the hidden states of one prompt.
    const bool goes_first = lane.worker->capacity().streaming.least > 0 && part->chunks.is_midway();
    queue.push_back({seq, &job, goes_first ? 0 : part->chunks.work_left()});
  }
  std::ranges::stable_sort(queue, {}, &Candidate::prompt_left);
  for (const Candidate& candidate : queue) {
    Part& part = *candidate.job->part_on(lane);
    // The part before may yet fail, so the last layers wait until it is confirmed.
    const int ready = &part == &candidate.job->parts.front()
                          ? layers_
                          : std::min(part.layers_received, part.chunks.last_group());
    if (const std::optional<ChunkedPrefill::Piece> piece = part.chunks.next_by_layer(ready)) {
      lane.layers_in_a_row = std::min(lane.layers_in_a_row + piece->layers.size(), layers_);
      submit_step(lane, {{candidate.seq, *piece}});
      return true;
    }
  }
  return false;
}

}  // namespace pd
