// Who may spell each family's added tokens, when none is flagged as special.

#include "conversation/control_tokens.h"

#include "support/support.h"
#include "text/tokenizer/description.h"

namespace pd::test {
namespace {

Origin speller_of(const std::string& token, const std::string& source = "", bool is_eos = false) {
  TokenizerDescription description{.vocabulary = {"a"}, .added_tokens = {{1, token}}};
  if (is_eos) description.eos = 1;
  const auto chat = ChatTemplate::from_sources({.templates = {{"default", "chat" + source}}});
  return find_spellers(Tokenizer(std::move(description)), chat ? &*chat : nullptr).at(1);
}

TEST(ControlTokens, OnlyTheTemplateSpellsATurnsMarkers) {
  for (const char* token :
       {"<start_of_turn>", "<end_of_turn>",  "<|turn>",          "<turn|>",
        "<|tool>",         "<tool|>",        "<|tool_response>", "<tool_response|>",
        "<|think|>",       "[INST]",         "[/INST]",          "<|end|>",
        "<|user|>",        "<|im_sep|>",     "<|start|>",        "<|channel|>",
        "<|message|>",     "<|call|>",       "<|eom|>",          "<|start_of_role|>",
        "<|observation|>", "<tool_response>"}) {
    EXPECT_EQ(speller_of(token), Origin::kTemplate) << token;
  }
  for (const char* token : {"[SYSTEM_PROMPT]", "[gMASK]", "<sop>", "<documents>"}) {
    EXPECT_EQ(speller_of(token, token), Origin::kTemplate) << token;
  }
  EXPECT_EQ(speller_of("</s>", "{{ eos_token }}", true), Origin::kTemplate);
}

TEST(ControlTokens, TheAssistantSpellsThoseOfReasoningAndCalls) {
  for (const char* token : {"<think>", "[THINK]", "<|channel>", "<channel|>", "<|tool_call>",
                            "<tool_call|>", "<|\"|>", "<arg_key>"}) {
    EXPECT_EQ(speller_of(token, token), Origin::kAssistant) << token;
  }
}

TEST(ControlTokens, GemmasTagsAndWhiteSpaceAreText) {
  for (const char* token : {"<table>", "<b>", "<s>", "</s>", "\n", "\n\n", "  ", "▁▁", "\t\t"}) {
    EXPECT_EQ(speller_of(token, "<start_of_turn>user\n\n  \t\t"), Origin::kInput) << token;
  }
}

}  // namespace
}  // namespace pd::test
