#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "engine/options.h"
#include "text/chat/chat_template.h"
#include "text/tokenizer/tokenizer.h"

namespace pd {

// A model's tokenizer and chat template. Each is read when first needed, so a prompt of token ids
// needs neither, and a raw prompt no template. For one thread at a time.
class ModelText {
 public:
  ModelText(std::filesystem::path folder, const EngineOptions& options)
      : folder_(std::move(folder)),
        replacement_(options.chat_template),
        use_bytes_(options.weights.random) {}

  bool has_tokenizer() const;
  const Tokenizer& tokenizer();

  bool has_chat_template();
  // The prompt for the assistant's next turn; see ChatTemplate::render. The template writes any BOS
  // itself, so encode the result without adding special tokens.
  std::string render(const OrderedJson& conversation);

 private:
  std::filesystem::path folder_;
  std::filesystem::path replacement_;
  bool use_bytes_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<ChatTemplate> template_;
};

}  // namespace pd
