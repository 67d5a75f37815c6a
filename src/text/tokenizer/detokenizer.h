#pragma once

#include <string>

#include "text/tokenizer/tokenizer.h"

namespace pd {

// Turns one sequence's tokens into text as they arrive. Every piece is valid UTF-8: the start of a
// character waits for its end, and bytes that form none become U+FFFD.
class Detokenizer {
 public:
  // With `continues_text` the tokens follow earlier text, so a leading space is theirs to keep.
  Detokenizer(Tokenizer tokenizer, bool continues_text);

  // The text that `token` completes. Special tokens and unused ids add none.
  std::string push(Token token);

  // U+FFFD for a character that was cut short, else "".
  std::string finish();

 private:
  std::string drain(bool at_end);

  Tokenizer tokenizer_;
  bool started_;
  std::string pending_;
};

}  // namespace pd
