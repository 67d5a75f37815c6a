#include "device/backend.h"

#include <algorithm>

#include "base/error.h"
#include "base/system.h"

namespace pd {

Capacity fit_capacity(const ModelSpec& spec, const RunnerOptions& options, std::size_t positions,
                      int step_tokens, const Capacity::Drafts& drafts,
                      const Capacity::Streaming& streaming) {
  // Each costs a row of logits, and a runner that streams is short of memory.
  const int most_outputs =
      streaming.most > 0 ? std::clamp((4 << 20) / spec.logit_count(), 32, 128) : 128;
  if (positions == 0) {
    fail("no memory is left for the KV cache; close other programs or use a smaller model");
  }
  Capacity capacity;
  const int wanted = options.context > 0 ? options.context : spec.context;
  capacity.context = static_cast<int>(std::min<std::size_t>(wanted, positions));
  capacity.step_tokens = options.step_tokens > 0 ? options.step_tokens : step_tokens;
  capacity.step_outputs = std::min(capacity.step_tokens, most_outputs);
  capacity.streaming = streaming;
  capacity.drafts = drafts;
  capacity.drafts.step_tokens = std::min(drafts.step_tokens, capacity.step_outputs);
  return capacity;
}

void require_features(std::string_view device, const ModelSpec& spec, Features offered) {
  if (const std::string missing = missing_features(spec, offered); !missing.empty()) {
    fail("{} cannot run this model: {}; use --device auto", device, missing);
  }
}

std::size_t kv_allowance(const ModelSpec& spec, const RunnerOptions& options, std::size_t memory) {
  constexpr int kLeastContext = 2048;
  constexpr int kAgentContext = 32768;
  constexpr int kCheckpoints = 2;
  if (options.kv_bytes > 0) return options.kv_bytes;
  const Retention retention(spec);
  const auto bytes_for = [&](int tokens) {
    const int padded = tokens + 2 * kPageTokens;
    return retention.bytes({padded}) + retention.lag_bytes(padded, 4096) +
           kCheckpoints * retention.state_bytes();
  };
  if (options.context > 0) return bytes_for(options.context);
  return std::clamp(memory / 5, bytes_for(std::min(spec.context, kLeastContext)),
                    bytes_for(std::min(spec.context, kAgentContext)));
}

MemoryNeed Backend::memory_need(const Model& model, int /*index*/) const {
  // Activations grow with the weights; logits and the tokenizer's tables with the vocabulary.
  const std::size_t working = (std::size_t{48} << 20) + model.bytes() / 16 +
                              static_cast<std::size_t>(model.spec.vocab) * 1024;
  return {.bytes = model.bytes() + working, .free = available_memory()};
}

std::string Backend::obstacle(const Model& model, int index) const {
  const std::string missing = missing_features(model.spec, features());
  return missing.empty() ? limit(model, index) : missing;
}

}  // namespace pd
