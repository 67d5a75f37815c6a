#pragma once

#include <filesystem>
#include <optional>

#include "model/gguf/file.h"
#include "text/chat/chat_template.h"
#include "text/tokenizer/tokenizer.h"

// The tokenizer and the chat template in a GGUF file's metadata. Errors name the file, and a file
// that has been written to since it was opened is one.
namespace pd::gguf {

bool has_tokenizer(const File& file);
Tokenizer read_tokenizer(const File& file);

// See ChatTemplate::load.
std::optional<ChatTemplate> read_chat_template(const File& file,
                                               const std::filesystem::path& replacement);

}  // namespace pd::gguf
