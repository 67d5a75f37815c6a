#include "device/progress.h"

#include <algorithm>
#include <set>

#include "base/error.h"

namespace pd {

const Progress::Sequence& Progress::find(SeqId seq) const {
  const auto found = sequences_.find(seq);
  if (found == sequences_.end()) fail("sequence {} is not open", seq);
  return found->second;
}

void Progress::open(SeqId seq, std::optional<Prefix> from) {
  if (sequences_.contains(seq)) fail("sequence {} is already open", seq);
  if (from) check_export(from->seq, {0, from->length});
  sequences_[seq].filled.assign(spec_.layer_count(), from ? from->length : 0);
}

int Progress::length(SeqId seq) const { return std::ranges::min(find(seq).filled); }

void Progress::truncate(SeqId seq, int length) {
  check_export(seq, {0, length});
  Sequence& sequence = sequences_.at(seq);
  std::ranges::fill(sequence.filled, length);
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
      (sequence.sampled_at != item.start || layers.size() < spec_.layer_count())) {
    return fmt::format("there is no sampled token to feed at position {}", item.start);
  }
  if (item.outputs > item.size() || (item.outputs > 0 && layers.end < spec_.layer_count())) {
    return "outputs need as many tokens, and the last layer";
  }
  if (item.outputs > 0 && item.sampling.repeat_penalty != 1 &&
      std::ssize(item.history) != item.start) {
    return "a repeat penalty needs the sequence's history";
  }
  if (!item.edits.valid_for(spec_.vocab)) return "the logit biases or the token mask are not valid";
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
  if (item.outputs > 0) sequence.sampled_at = item.end();
}

void Progress::check_export(SeqId seq, Range tokens) const {
  if (tokens.begin < 0 || tokens.size() < 0 || tokens.end > length(seq)) {
    fail("positions [{}, {}) are not among the {} that sequence {} holds", tokens.begin, tokens.end,
         length(seq), seq);
  }
}

void Progress::check_import(SeqId seq, const KvSlab& slab) const {
  if (slab.layer < 0 || slab.layer >= spec_.layer_count() ||
      slab.width != spec_.kv_width(slab.layer) || (slab.width > 0 && !slab.data)) {
    fail("KV of width {} for layer {} does not fit this model", slab.width, slab.layer);
  }
  const int filled = find(seq).filled[slab.layer];
  if (slab.tokens.begin != filled || slab.tokens.empty() || slab.tokens.end > capacity_.context) {
    fail("KV for positions [{}, {}) cannot follow the {} that layer {} holds", slab.tokens.begin,
         slab.tokens.end, filled, slab.layer);
  }
}

void Progress::advance(SeqId seq, const KvSlab& slab) {
  sequences_.at(seq).filled[slab.layer] = slab.tokens.end;
}

}  // namespace pd
