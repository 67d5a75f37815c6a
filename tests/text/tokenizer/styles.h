#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/tokenizer.h"

// The fixtures that tests/oracles/make_tokenizer_fixtures.py writes.
namespace pd::test {

// A text, with what `tokenizers` encodes it to and decodes that to.
struct Answer {
  std::string text;
  std::vector<Token> ids;
  std::string decoded;
};

std::vector<std::string> style_names();
std::vector<Answer> style_answers(const std::string& style);

// The style's tokenizer.json, after a JSON merge patch.
std::string style_document(const std::string& style, std::string_view patch = "{}");

Tokenizer load_document(std::string_view document);
Tokenizer load_style(const std::string& style, std::string_view patch = "{}");

std::string decode(const Tokenizer& tokenizer, const std::vector<Token>& ids,
                   bool continues_text = false);

}  // namespace pd::test
