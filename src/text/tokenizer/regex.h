#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

struct pcre2_real_code_8;

namespace pd::bpe {

// A pattern written for Oniguruma, the engine in `tokenizers`, and run by PCRE2. Thread-safe.
class Regex {
 public:
  // Throws Error for bad syntax, and for syntax that the two engines read differently.
  explicit Regex(std::string_view pattern);

  // Calls visit(part, is_match) for the matches and the gaps between them, in order, leaving out
  // empty ones. `text` must be valid UTF-8. Throws Error if the pattern backtracks without end.
  void split(std::string_view text, const std::function<void(std::string_view, bool)>& visit) const;

 private:
  std::shared_ptr<const pcre2_real_code_8> code_;
};

// The pattern that matches just this text.
std::string literal_pattern(std::string_view text);

}  // namespace pd::bpe
