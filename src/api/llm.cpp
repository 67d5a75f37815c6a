#include "pd/llm.h"

#include "conversation/responder.h"

namespace pd {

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
