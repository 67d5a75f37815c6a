#include "conversation/context_limit.h"

#include <algorithm>

namespace pd {

ContextLimit::ContextLimit(const ModelSpec& spec, const EngineOptions& options,
                           std::optional<int> held)
    : model_tokens_(spec.context),
      wanted_tokens_(options.context > 0 ? options.context : spec.context),
      tokens_(held.value_or(wanted_tokens_)) {}

void ContextLimit::check(std::optional<std::size_t> length) const {
  const std::size_t least = length.value_or(tokens_ + std::size_t{1});
  const std::string remedy =
      least > model_tokens_ ? fmt::format("shorten it, as the model was made for {}", model_tokens_)
      : tokens_ < wanted_tokens_ ? "shorten it, or free some memory for a longer context"
                                 : "shorten it or raise --context";
  if (!length) throw PromptTooLong(fmt::format("more than {}", tokens_), tokens_, remedy);
  check_prompt_length(least, tokens_, remedy);
}

}  // namespace pd
