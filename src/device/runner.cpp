#include "device/runner.h"

#include <algorithm>

namespace pd {

ItemResult ItemResult::out_of_memory() {
  return {Status::kOutOfMemory,
          "out of memory for the KV cache; shorten the prompt or the answer, or free some memory"};
}

ItemResult ItemResult::not_finite() {
  return failure(
      "the model computed NaN or infinite values: its weights are damaged or overflow 16 bits; "
      "download it again, or try --device reference");
}

ItemResult ItemResult::sampled(std::vector<Token> tokens, std::vector<float> logits) {
  if (std::ranges::find(tokens, kNoToken) != tokens.end()) return not_finite();
  return {.tokens = std::move(tokens), .logits = std::move(logits)};
}

void keep_ok_items(Step& step, std::span<const ItemResult> results) {
  std::vector<Item> kept;
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (results[i].ok()) kept.push_back(std::move(step.items[i]));
  }
  step.items = std::move(kept);
}

void merge_results(std::span<ItemResult> results, std::vector<ItemResult> of_ok_items) {
  std::size_t next = 0;
  for (ItemResult& result : results) {
    if (result.ok()) result = std::move(of_ok_items.at(next++));
  }
}

ItemResult sample_on_host(const Item& item, std::span<const Token> tokens,
                          std::span<const float> logits) {
  std::vector<Token> seen = item.history;
  seen.insert(seen.end(), tokens.begin(), tokens.end());
  std::vector<Token> samples;
  for (int output = 0; output < item.outputs; ++output) {
    const std::size_t vocab = logits.size() / item.outputs;
    const int later = item.outputs - 1 - output;
    samples.push_back(sample(logits.subspan(output * vocab, vocab), item.sampling,
                             item.end() - later, std::span(seen).first(seen.size() - later),
                             item.edits_for(output)));
  }
  if (!item.want_logits) logits = {};
  return ItemResult::sampled(std::move(samples), {logits.begin(), logits.end()});
}

}  // namespace pd
