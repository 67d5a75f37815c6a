#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "api/access.h"
#include "text/grammar/grammar.h"

namespace pd::server {

// What requests need to know of the model, worked out once. Any thread may use it.
class ServedModel {
 public:
  // Throws Error if the model has no tokenizer.
  ServedModel(Llm& loaded, std::string model_name);

  // Throws ApiError if there is none.
  const ChatTemplate& chat_template() const;
  // Holds an answer to `grammar`.
  std::shared_ptr<TokenGuide> guide(const Grammar& grammar) const;

  Llm& llm;
  Engine& engine;
  const std::string name;
  const Tokenizer tokenizer;
  const std::vector<Token> eos;
  const std::vector<Token> markers;  // see marker_tokens
  const bool thinks;                 // <think> is a token of its own
  ToolStyle tool_style = ToolStyle::kNone;

 private:
  std::optional<ChatTemplate> template_;
  mutable std::mutex index_mutex_;
  mutable std::shared_ptr<const TokenIndex> index_;  // made when first needed
};

}  // namespace pd::server
