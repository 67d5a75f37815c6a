#pragma once

#include <string>
#include <string_view>

#include "base/error.h"

// The two ways to turn a tokenizer down. Whoever read the file puts its name in front.
namespace pd::bpe {

// Text from a file, fit for a one-line message.
inline std::string excerpt(std::string_view text) {
  return fmt::format("{:?}", text.substr(0, 60));
}

[[noreturn]] inline void unsupported(std::string_view what) {
  fail("{} is not supported; use a model with a byte-level or SentencePiece-style BPE tokenizer",
       what);
}

[[noreturn]] inline void malformed(std::string_view cause) {
  fail("{}; mend the file or get a fresh copy", cause);
}

}  // namespace pd::bpe
