#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/options.h"
#include "text/chat/chat_template.h"
#include "text/tokenizer/tokenizer.h"

namespace pd {
namespace gguf {
class File;
}

// A model's tokenizer and chat template. Each is read when first needed, so a prompt of token ids
// needs neither, and a raw prompt no template. For one thread at a time.
class ModelText {
 public:
  // `path` is a folder or a GGUF file. Throws Error if the file's header is damaged.
  ModelText(std::filesystem::path path, const EngineOptions& options);

  bool has_tokenizer() const { return has_tokenizer_; }
  const Tokenizer& tokenizer();

  bool has_chat_template();
  const ChatTemplate& chat_template();  // Throws Error if there is none.

 private:
  std::filesystem::path path_;
  std::shared_ptr<const gguf::File> gguf_;  // null for a folder
  std::filesystem::path replacement_;
  bool use_bytes_;
  bool has_tokenizer_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<ChatTemplate> template_;
};

}  // namespace pd
