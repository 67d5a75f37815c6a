#include "model/gguf/end_tokens.h"

#include <algorithm>
#include <array>
#include <set>

namespace pd::gguf {
namespace {

// Control tokens that end an answer. A file has room for one EOS, and seldom names the others.
constexpr auto kEndings =
    std::to_array<std::string_view>({"</s>", "<|end|>", "<|end_of_text|>", "<|endoftext|>",
                                     "<|eom_id|>", "<|eot_id|>", "<|im_end|>"});

}  // namespace

std::vector<Token> read_eos(const Metadata& metadata) {
  constexpr float kControl = 3;
  std::set<Token> eos;
  for (const char* role : {"eos", "eot", "eom"}) {
    if (const std::optional<Token> token = metadata.token(role)) eos.insert(*token);
  }
  const std::vector<std::string_view> tokens = metadata.texts("tokenizer.ggml.tokens");
  const std::vector<float> types = metadata.numbers("tokenizer.ggml.token_type");
  for (Token token = 0; token < std::min(tokens.size(), types.size()); ++token) {
    if (types[token] == kControl && std::ranges::count(kEndings, tokens[token]) > 0) {
      eos.insert(token);
    }
  }
  return {eos.begin(), eos.end()};
}

}  // namespace pd::gguf
