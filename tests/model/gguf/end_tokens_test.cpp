// Where each family's answers end, in a GGUF file and in a folder.

#include "model/gguf/end_tokens.h"

#include "engine/end_tokens.h"
#include "model/gguf/file.h"
#include "model/gguf/writer.h"
#include "support/support.h"
#include "text/tokenizer/description.h"

namespace pd::test {
namespace {

using Spellings = std::vector<std::string>;

constexpr std::uint32_t kNormalType = 1;
constexpr std::uint32_t kControlType = 3;
constexpr std::uint32_t kUserDefinedType = 4;

Spellings spellings_of(const std::vector<Token>& ids, const Spellings& tokens) {
  Spellings result;
  result.reserve(ids.size());
  for (const Token id : ids) result.push_back(tokens.at(id));
  return result;
}

// In both, the first token is the EOS.
Spellings ends_in_file(const Spellings& tokens, std::uint32_t type, GgufWriter writer = {}) {
  writer.keys["tokenizer.ggml.tokens"] = texts(tokens);
  writer.keys["tokenizer.ggml.token_type"] = list(Spellings(tokens.size(), u32(type)));
  writer.keys["tokenizer.ggml.eos_token_id"] = u32(0);
  const TempDir folder;
  const gguf::File file(folder.write("a.gguf", writer.bytes()));
  return spellings_of(gguf::read_eos(file.metadata()), tokens);
}

Spellings ends_in_folder(const Spellings& tokens, const std::vector<Token>& listed = {}) {
  TokenizerDescription description{.vocabulary = tokens, .eos = 0};
  for (Token id = 0; id < tokens.size(); ++id) description.added_tokens.push_back({id, tokens[id]});
  return spellings_of(end_tokens(listed, Tokenizer(std::move(description))), tokens);
}

TEST(EndTokens, EachFamilyEndsItsTurnThoughOnlyItsEosIsNamed) {
  // The tokens that end an answer, and then some that must not.
  const std::vector<std::pair<Spellings, Spellings>> families = {
      {{"<eos>", "<end_of_turn>"}, {"<start_of_turn>"}},
      {{"<eos>", "<turn|>", "<|tool_response>"}, {"<|turn>", "<channel|>", "<tool_call|>"}},
      {{"<|endoftext|>", "<|end|>"}, {"<|user|>", "<|tool_call|>", "<|tool_response|>"}},
      {{"<|endoftext|>", "<|return|>", "<|call|>"}, {"<|end|>", "<|start|>", "<|channel|>"}},
      {{"<|end_of_text|>", "<|eot|>"}, {"<|eom|>", "<|start|>"}},
      {{"<|endoftext|>", "<|user|>", "<|observation|>"}, {"<|assistant|>"}},
      {{"<|end_of_text|>"}, {"<|end_of_role|>"}}};
  for (const auto& [ends, others] : families) {
    Spellings tokens = ends;
    tokens.insert(tokens.end(), others.begin(), others.end());
    for (const std::uint32_t type : {kNormalType, kControlType, kUserDefinedType}) {
      EXPECT_EQ(ends_in_file(tokens, type), ends) << type;
    }
    EXPECT_EQ(ends_in_folder(tokens), ends);
  }
}

TEST(EndTokens, OtherEndingsCountOnlyAsControlTokens) {
  const Spellings tokens = {"x", "</s>", "<eos>", "<|im_end|>", "<|file_sep|>"};
  EXPECT_EQ(ends_in_file(tokens, kControlType), tokens);
  EXPECT_EQ(ends_in_file(tokens, kUserDefinedType), Spellings{"x"});
  EXPECT_EQ(ends_in_file(tokens, kNormalType), Spellings{"x"});
  EXPECT_EQ(ends_in_folder(tokens, {3, 0, 3}), (Spellings{"x", "<|im_end|>"}));
}

TEST(EndTokens, TheEndOfReasoningEndsNothingEvenIfListed) {
  GgufWriter writer;
  writer.keys["tokenizer.ggml.eom_token_id"] = u32(1);
  for (const Spellings& tokens :
       {Spellings{"<|return|>", "<|end|>"}, Spellings{"<|eot|>", "<|eom|>"}}) {
    EXPECT_EQ(ends_in_file(tokens, kControlType, writer), Spellings{tokens[0]});
    EXPECT_EQ(ends_in_folder(tokens, {1}), Spellings{tokens[0]});
  }
}

}  // namespace
}  // namespace pd::test
