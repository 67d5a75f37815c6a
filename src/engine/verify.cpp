#include "engine/verify.h"

#include "backends/reference/reference.h"
#include "engine/devices.h"

namespace pd {

Verdict verify(const OpenModel& open, const EngineOptions& options, std::span<const Token> prompt) {
  open.check_tokens(prompt);
  const Placements placements = place(options, *open.model);
  const std::unique_ptr<Runner> decode = placements.decode.load(open.model);
  check_prompt_length(prompt.size(), decode->capacity().context);
  const auto prefill = placements.prefill ? placements.prefill->load(open.model) : nullptr;
  const auto reference = make_reference_backend()->load(open.model, {.context = options.context});

  const int layers = open.config.spec.layers;
  const Trace actual = trace_prompt(prefill ? *prefill : *decode, *decode, 1, layers, prompt);
  const Trace expected = trace_prompt(*reference, *reference, 1, layers, prompt);
  return {placements.prefill.value_or(placements.decode).name, placements.decode.name,
          static_cast<int>(prompt.size()), compare(actual, expected)};
}

}  // namespace pd
