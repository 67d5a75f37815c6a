#include "engine/verify.h"

#include <algorithm>

#include "backends/reference/reference.h"
#include "engine/devices.h"

namespace pd {
namespace {

// Long enough to cross a KV page, short enough for the reference.
std::vector<Token> stock_prompt(OpenModel& open, int context) {
  constexpr int kLength = 80;
  std::vector<Token> ids;
  if (open.text.has_tokenizer()) {
    ids = open.text.tokenizer().encode(
        "The ferry left the harbour at 6:45, an hour before the fog lifted. On board were twelve "
        "crates of apples, a piano tuner, and a girl who counted the buoys aloud as they passed. "
        "Halfway across, the engine coughed twice and stopped. The captain, who had seen this "
        "before, asked whether anyone had a small screwdriver, and everyone turned to look at the",
        true);
  } else {
    for (int i = 0; i < kLength; ++i)
      ids.push_back(static_cast<Token>(random_bits(1, i) % open.config.spec.vocab));
  }
  ids.resize(std::min<std::size_t>({ids.size(), 2 * kLength, static_cast<std::size_t>(context)}));
  return ids;
}

}  // namespace

Verifier::Verifier(OpenModel& open, const EngineOptions& options,
                   std::optional<std::vector<Token>> prompt)
    : model_(open.model) {
  const auto reference = make_reference_backend()->load(model_, {.context = options.context});
  const int context = reference->capacity().context;
  prompt_ = prompt ? std::move(*prompt) : stock_prompt(open, context);
  open.check_tokens(prompt_);
  check_prompt_length(prompt_.size(), context);
  expected_ = trace_prompt(*reference, *reference, 1, model_->spec.layer_count(), prompt_);
}

Verdict Verifier::check(const EngineOptions& options) const {
  const Placements placements = place(options, *model_);
  const LoadedDevices loaded(placements, model_);
  Runner& decode = *loaded.owned.front();
  check_prompt_length(prompt_.size(), decode.capacity().context);
  // All but the last token must fit the prefill devices, or they would go partly unchecked.
  for (const Runner* reader : loaded.readers) {
    if (const int most = reader->capacity().context + 1; std::ssize(prompt_) > most) {
      fail(
          "the prompt has {} tokens and {} can be checked on {}; shorten it or raise that device's "
          "context (--ane-context for Core ML)",
          prompt_.size(), placements.reader_names(), most);
    }
  }
  const Trace actual = trace_prompt(loaded.readers, decode, 1, model_->spec.layer_count(), prompt_);
  model_->check_files();
  return {placements.reader_names(), placements.devices.front().name,
          static_cast<int>(prompt_.size()), compare(actual, expected_)};
}

}  // namespace pd
