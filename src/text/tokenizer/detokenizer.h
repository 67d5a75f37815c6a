#pragma once

#include <string>
#include <vector>

#include "text/tokenizer/tokenizer.h"

namespace pd {

// Turns one sequence's tokens into text as they arrive. Every piece is valid UTF-8: the start of a
// character waits for its end, and bytes that form none become U+FFFD.
class Detokenizer {
 public:
  // With `continues_text` the tokens follow earlier text, so a leading space is theirs to keep.
  // `shown` are special tokens whose text is written out.
  Detokenizer(Tokenizer tokenizer, bool continues_text, std::vector<Token> shown = {});

  // The text that `token` completes. Other special tokens and unused ids add none.
  std::string push(Token token);

  bool hides(Token token) const;  // whether it is special and not shown

  // U+FFFD for a character that was cut short, else "".
  std::string finish();

 private:
  std::string drain(bool at_end);

  Tokenizer tokenizer_;
  std::vector<Token> shown_;
  bool started_;
  std::string pending_;
};

}  // namespace pd
