#include "device/progress.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/error.h"

namespace pd {

const Progress::Sequence& Progress::find(SeqId seq) const {
  const auto found = sequences_.find(seq);
  if (found == sequences_.end()) fail("sequence {} is not open", seq);
  return found->second;
}

void Progress::hold(Sequence& sequence, Range guesses) {
  sequence.guesses = guesses;
  sequence.held = sequence.checkpoints;
  for (int position = guesses.begin; position < guesses.end; ++position)
    sequence.held.insert(position);
}

void Progress::open(SeqId seq, std::optional<Prefix> from) {
  if (sequences_.contains(seq)) fail("sequence {} is already open", seq);
  const int length = from ? from->length : 0;
  Sequence sequence = {std::vector(spec_.layer_count(), length),
                       std::vector(spec_.layer_count(), 0)};
  if (from && from->only_full_attention) {
    check_held(from->seq, {0, length});
    sequence.lacks_until = sequence.filled;
  } else if (from) {
    check_resumable(from->seq, length);
    const Positions& all = find(from->seq).checkpoints;
    sequence.checkpoints.insert(all.begin(), all.upper_bound(length));
  }
  hold(sequences_[seq] = std::move(sequence), {});
}

int Progress::length(SeqId seq) const { return std::ranges::min(find(seq).filled); }

// For a layer that has not passed `position`, or that has a window and has kept it.
bool Progress::can_go_on(const Sequence& sequence, int layer, int position) const {
  const int gap_end = sequence.lacks_until[layer];
  if (gap_end == 0) return true;
  if (retention_.layers()[layer].state_size > 0) return position > gap_end;
  const int window = retention_.layers()[layer].width > 0 ? retention_.window(layer) : 0;
  return window == 0 || first_kept(window, position) >= gap_end;
}

void Progress::set_checkpoints(SeqId seq, const Positions& positions) {
  const Sequence& sequence = find(seq);
  for (const int position : positions) {
    if (sequence.checkpoints.contains(position) || resumable(seq, position) == position) continue;
    for (int layer = 0; layer < spec_.layer_count(); ++layer) {
      if (sequence.filled[layer] > position || !can_go_on(sequence, layer, position)) {
        fail("it is too late for a checkpoint at position {} of sequence {}", position, seq);
      }
    }
  }
  sequences_.at(seq).checkpoints = positions;
  hold(sequences_.at(seq), sequence.guesses);
}

int Progress::resumable(SeqId seq, int wanted) const {
  const Sequence& sequence = find(seq);
  const int end = length(seq);
  Positions held(sequence.held.begin(), sequence.held.upper_bound(end));
  bool holds_end = true;
  for (int layer = 0; layer < spec_.layer_count(); ++layer) {
    holds_end &= can_go_on(sequence, layer, end) &&
                 (retention_.layers()[layer].state_size == 0 || sequence.filled[layer] == end);
  }
  if (holds_end) held.insert(end);
  return retention_.latest(held, std::max(wanted, 0));
}

void Progress::truncate(SeqId seq, int length) {
  check_resumable(seq, length);
  Sequence& sequence = sequences_.at(seq);
  std::ranges::fill(sequence.filled, length);
  std::ranges::fill(sequence.lacks_until, 0);
  std::erase_if(sequence.checkpoints, [&](int position) { return position > length; });
  hold(sequence, {});
  sequence.paused.clear();
  sequence.sampled_at = -1;
}

std::string Progress::fault(const Item& item, Range layers) const {
  const auto found = sequences_.find(item.seq);
  if (found == sequences_.end()) return fmt::format("sequence {} is not open", item.seq);
  const Sequence& sequence = found->second;
  for (int layer = layers.begin; layer < layers.end; ++layer) {
    if (sequence.filled[layer] != item.start) {
      return fmt::format("layer {} holds {} positions, but the tokens start at {}", layer,
                         sequence.filled[layer], item.start);
    }
    if (!can_go_on(sequence, layer, item.start)) {
      return fmt::format("layer {} was not handed all that it needs at {}", layer, item.start);
    }
  }
  for (const Positions* stops : {&sequence.checkpoints, &item.tee_stops}) {
    const auto next = stops->upper_bound(item.start);
    if (retention_.is_recurrent() && next != stops->end() && *next < item.end()) {
      return fmt::format("the state at position {} is wanted, so an item must end there", *next);
    }
  }
  if (item.end() > capacity_.context) {
    return fmt::format("{} positions do not fit a context of {}", item.end(), capacity_.context);
  }
  if (layers.begin > 0) {
    const auto paused = sequence.paused.find(item.start);
    if (paused == sequence.paused.end() || paused->second.end != item.end() ||
        paused->second.next_layer != layers.begin) {
      return fmt::format("these tokens have not been through the layers below {}", layers.begin);
    }
  }
  if (item.tokens.empty() &&
      (spec_.embeds || sequence.sampled_at != item.start || layers.size() < spec_.layer_count())) {
    return fmt::format("there is no sampled token to feed at position {}", item.start);
  }
  if (item.outputs > item.size() || (item.outputs > 0 && layers.end < spec_.layer_count())) {
    return "outputs need as many tokens, and the last layer";
  }
  if (item.outputs > 0 && item.sampling.repeat_penalty != 1 &&
      std::ssize(item.history) != item.start) {
    return "a repeat penalty needs the sequence's history";
  }
  if (item.draft != 0 && (capacity_.drafts.step_tokens == 0 || item.draft != item.size() - 1 ||
                          item.draft > capacity_.drafts.longest ||
                          item.outputs % item.size() != 0 || item.tee || layers.begin > 0)) {
    return "a draft needs a runner that takes one, all the layers, its outputs, and no tee";
  }
  const auto valid = [&](const LogitEdits& edits) { return edits.valid_for(spec_.vocab); };
  if (!valid(item.edits) || !std::ranges::all_of(item.draft_edits, valid) ||
      (!item.draft_edits.empty() && std::ssize(item.draft_edits) != item.draft)) {
    return "the logit biases or the token mask are not valid";
  }
  if (((item.want_hidden || !item.hidden.empty()) && capacity_.drafts.step_tokens == 0) ||
      (!item.hidden.empty() && std::ssize(item.hidden) != item.size() * spec_.hidden)) {
    return "hidden states need a runner that takes them, and a row for each token";
  }
  for (const std::vector<Token>* tokens : {&item.tokens, &item.history}) {
    for (const Token token : *tokens) {
      if (token < 0 || token >= spec_.vocab) {
        return fmt::format("token id {} is outside the model's vocabulary of {}", token,
                           spec_.vocab);
      }
    }
  }
  return "";
}

std::vector<ItemResult> Progress::check(const Step& step) const {
  if (step.layers.begin < 0 || step.layers.empty() || step.layers.end > spec_.layer_count()) {
    fail("layers [{}, {}) are not among the model's {}", step.layers.begin, step.layers.end,
         spec_.layer_count());
  }
  if (const int group = capacity_.layer_group;
      step.layers.begin % group != 0 ||
      (step.layers.end % group != 0 && step.layers.end < spec_.layer_count())) {
    fail("layers [{}, {}) are not whole groups of {}", step.layers.begin, step.layers.end, group);
  }
  std::vector<ItemResult> results;
  std::set<SeqId> seen;
  int tokens = 0;
  int outputs = 0;
  for (const Item& item : step.items) {
    if (!seen.insert(item.seq).second) fail("sequence {} is in one step twice", item.seq);
    if (item.outputs < 0) fail("an item cannot have {} outputs", item.outputs);
    tokens += item.size();
    outputs += item.outputs;
    std::string error = fault(item, step.layers);
    results.push_back(error.empty() ? ItemResult() : ItemResult::failure(std::move(error)));
  }
  if (tokens > capacity_.step_tokens || outputs > capacity_.step_outputs) {
    fail("a step of {} tokens and {} outputs is over the runner's limits of {} and {}", tokens,
         outputs, capacity_.step_tokens, capacity_.step_outputs);
  }
  return results;
}

void Progress::advance(const Item& item, Range layers) {
  Sequence& sequence = sequences_.at(item.seq);
  std::fill_n(sequence.filled.begin() + layers.begin, layers.size(), item.end());
  if (layers.end < spec_.layer_count()) {
    sequence.paused[item.start] = {item.end(), layers.end};
  } else {
    sequence.paused.erase(item.start);
  }
  if (item.draft > 0 || !sequence.guesses.empty())
    hold(sequence, {item.end() - item.draft, item.end()});
  if (item.outputs > 0) sequence.sampled_at = item.end();
}

void Progress::check_held(SeqId seq, Range tokens) const {
  if (tokens.begin < 0 || tokens.size() < 0 || tokens.end > length(seq)) {
    fail("positions [{}, {}) are not among the {} that sequence {} holds", tokens.begin, tokens.end,
         length(seq), seq);
  }
}

void Progress::check_resumable(SeqId seq, int position) const {
  check_held(seq, {0, position});
  if (const int latest = resumable(seq, position); latest != position) {
    fail("sequence {} cannot go on from position {}, but only from {}", seq, position, latest);
  }
}

std::vector<KvSlab> Progress::outline_export(SeqId seq, Range tokens) const {
  check_held(seq, tokens);
  if (tokens.empty()) return {};
  check_resumable(seq, tokens.end);
  std::vector<KvSlab> slabs;
  for (int layer = 0; layer < spec_.layer_count(); ++layer) {
    for (KvSlab& slab : retention_.outline(layer, tokens)) slabs.push_back(std::move(slab));
  }
  return slabs;
}

std::vector<KvSlab> Progress::outline_tee(const Item& item, int layer) const {
  if (!item.tee) return {};
  return retention_.outline(layer, {item.start, item.end()}, item.tee_stops);
}

void Progress::check_import(SeqId seq, const KvSlab& slab) const {
  if (!retention_.fits(slab)) {
    fail("KV of width {} for layer {} does not fit this model", slab.width, slab.layer);
  }
  const int filled = find(seq).filled[slab.layer];
  if (slab.tokens.begin != filled || slab.tokens.empty() || slab.tokens.end > capacity_.context) {
    fail("KV for positions [{}, {}) cannot follow the {} that layer {} holds", slab.tokens.begin,
         slab.tokens.end, filled, slab.layer);
  }
  if (!retention_.suffices(slab, checkpoints(seq))) {
    fail("KV for positions [{}, {}) of layer {} leaves out what a checkpoint needs",
         slab.tokens.begin, slab.tokens.end, slab.layer);
  }
  if (!std::all_of(slab.state(), slab.state() + slab.state_size,
                   [](float number) { return std::isfinite(number); })) {
    throw Error(ItemResult::not_finite().error);
  }
}

void Progress::advance(SeqId seq, const KvSlab& slab) {
  Sequence& sequence = sequences_.at(seq);
  sequence.filled[slab.layer] = slab.tokens.end;
  if (!sequence.guesses.empty()) hold(sequence, {});
  if (slab.width == 0) sequence.lacks_until[slab.layer] = slab.is_blank() ? slab.tokens.end : 0;
}

}  // namespace pd
