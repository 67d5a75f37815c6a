#include "model/gguf/end_tokens.h"

#include <algorithm>
#include <array>
#include <set>

#include "model/turn_ends.h"

namespace pd::gguf {
namespace {

// A file has room for one EOS, and seldom names the others. These count only as control tokens,
// since </s> is plain text to Qwen and an HTML tag to Gemma. Those from <fim_pad> on end a
// completion of code.
constexpr auto kEndings = std::to_array<std::string_view>(
    {"</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>",
     "<｜end▁of▁sentence｜>", "<fim_pad>", "<reponame>", "<|file_sep|>", "<|fim_pad|>",
     "<|repo_name|>"});

}  // namespace

std::vector<Token> read_eos(const Metadata& metadata) {
  constexpr float kControl = 3;
  std::set<Token> eos;
  for (const char* role : {"eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"}) {
    if (const std::optional<Token> token = metadata.token(role)) eos.insert(*token);
  }
  const std::vector<std::string_view> tokens = metadata.texts("tokenizer.ggml.tokens");
  const std::vector<float> types = metadata.numbers("tokenizer.ggml.token_type");
  Markers markers;  // of any type, as converters do not always know them
  for (Token token = 0; token < tokens.size(); ++token) {
    const std::string_view text = tokens[token];
    if (!text.starts_with('<') || !text.ends_with('>')) continue;
    markers.emplace(text, token);
    const bool is_control = token < types.size() && types[token] == kControl;
    if (is_control && std::ranges::count(kEndings, text) > 0) eos.insert(token);
  }
  for (const Token token : turn_ends(markers)) eos.insert(token);
  for (const Token token : reasoning_ends(markers)) eos.erase(token);
  return {eos.begin(), eos.end()};
}

}  // namespace pd::gguf
