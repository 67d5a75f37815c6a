#include "engine/drafters.h"

#include <utility>

#include "base/error.h"
#include "scheduler/drafts/model_drafter.h"

namespace pd {
namespace {

// Models of one family differ in a few added tokens, and in the padding of their tables.
void check_vocabulary(OpenModel& draft, OpenModel& target, const std::string& name) {
  constexpr int kMostUnshared = 1024;
  const auto refuse = [&](const std::string& how) {
    fail("the draft model {} has another vocabulary: {}; use a smaller model of the same family",
         name, how);
  };
  const int theirs = draft.config.spec.vocab;
  const int ours = target.config.spec.vocab;
  if (std::abs(theirs - ours) > std::min(kMostUnshared, ours / 64))
    refuse(fmt::format("{} tokens, not {}", theirs, ours));
  if (!draft.text.has_tokenizer() || !target.text.has_tokenizer()) return;
  const Tokenizer& a = draft.text.tokenizer();
  const Tokenizer& b = target.text.tokenizer();
  for (Token token = 0; token < std::min(a.size(), b.size()); ++token) {
    const std::string one = a.token_bytes(token);
    const std::string other = b.token_bytes(token);
    if (one != other && !one.empty() && !other.empty() &&
        !(a.is_special(token) && b.is_special(token)))
      refuse(fmt::format("its token {} is {:?}, not {:?}", token, one, other));
  }
}

std::shared_ptr<const Model> open_draft_model(OpenModel& target, EngineOptions options) {
  options.model = std::exchange(options.draft, "off");
  options.chat_template.clear();
  OpenModel draft(options, false);
  require_head(draft.config.spec);
  check_vocabulary(draft, target, options.model);
  return draft.model;
}

std::shared_ptr<Drafter> load_drafter(const std::shared_ptr<const Model>& model,
                                      const Model& target, const EngineOptions& options,
                                      const Placement& decoder, const Worker& worker) {
  Placement placement = place_drafter(options, *model, decoder);
  placement.options.context = worker.capacity().context;
  placement.options.kv_bytes = worker.kv_bytes() / 8;
  auto loaded = std::make_unique<Worker>(placement.name, [&] { return placement.load(model); });
  return make_model_drafter(std::move(loaded), *model, target);
}

}  // namespace

Drafters load_drafters(OpenModel& target, const EngineOptions& options, const Placement& decoder,
                       const Worker& worker) {
  const bool is_auto = options.draft == "auto";
  if (options.draft == "off" || target.config.spec.embeds) return {};

  Drafters drafters = {.lookup = is_auto || options.draft == "lookup", .forced = true};
  const std::shared_ptr<const Model> head = prediction_head_of(target.model);
  const auto load = [&](const std::shared_ptr<const Model>& model) {
    drafters.model = load_drafter(model, *target.model, options, decoder, worker);
  };
  if (options.draft == "mtp") {
    if (!head) fail("this model has no prediction head; use --draft lookup or a smaller model");
    load(head);
  } else if (options.has_draft_model()) {
    load(open_draft_model(target, options));
  } else if (is_auto && head) {
    try {
      load(head);
    } catch (const Error& error) {
      options.warn(fmt::format("not drafting with the prediction head: {}", error.what()));
    }
  }
  return drafters;
}

}  // namespace pd
