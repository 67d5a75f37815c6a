#include "engine/tokenizer_check.h"

#include "engine/gguf_text.h"

namespace pd {

TextCheck tokenizer_check() {
  return {.folder = [](const std::filesystem::path& folder) { Tokenizer::load(folder); },
          .gguf =
              [](const gguf::File& file) {
                if (gguf::has_tokenizer(file)) gguf::read_tokenizer(file);
              }};
}

}  // namespace pd
