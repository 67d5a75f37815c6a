#include "pd/llm.h"

#include "base/error.h"
#include "conversation/responder.h"

namespace pd {
namespace {

EngineOptions engine_options(const std::string& model, const LoadOptions& options) {
  if (options.context < 0 || options.threads < 0 || options.threads > 1024) {
    fail<UsageError>("context and threads cannot be negative, and threads go up to 1024");
  }
  EngineOptions result = {.model = model,
                          .prefill = options.prefill,
                          .decode = options.decode,
                          .weights = {.random = options.random_weights},
                          .context = options.context,
                          .threads = options.threads,
                          .chat_template = options.chat_template,
                          .peers = options.peers,
                          .draft = options.draft,
                          .draft_device = options.draft_device};
  choose_weights(options.weights, result.weights);
  result.remote.key = options.peer_key;
  result.remote.allow_coarser = options.allow_coarser_peer;
  if (options.on_warning) result.core_ml.reports.warn = result.warn = options.on_warning;
  return result;
}

}  // namespace

Llm::Llm(const std::string& model, const LoadOptions& options)
    : responder_(std::make_unique<Responder>(engine_options(model, options))) {}
Llm::~Llm() = default;
Llm::Llm(Llm&&) noexcept = default;
Llm& Llm::operator=(Llm&&) noexcept = default;

int Llm::context() const noexcept { return responder_->context().tokens(); }

Reply Llm::chat(const std::vector<Message>& messages, const GenerateOptions& options) {
  Chat chat;
  for (const auto& [role, content] : messages) chat.turns.push_back({role, content});
  return responder_->reply(responder_->prompt(chat), options);
}

Reply Llm::generate(std::string_view prompt, const GenerateOptions& options) {
  return responder_->reply(responder_->prompt(std::string(prompt), true), options);
}

Reply Llm::generate_from_ids(const std::vector<std::int32_t>& prompt,
                             const GenerateOptions& options) {
  return responder_->reply({.ids = prompt}, options);
}

}  // namespace pd
