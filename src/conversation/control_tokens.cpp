#include "conversation/control_tokens.h"

#include <algorithm>
#include <array>

namespace pd {
namespace {

// What models write inside their own turn. None of these opens or ends a turn.
constexpr auto kReplyMarkers = std::to_array<std::string_view>(
    {"<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>",
     // Mistral
     "[TOOL_CALLS]", "[THINK]", "[/THINK]", "[ARGS]", "[CALL_ID]",
     // DeepSeek
     "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", "<｜tool▁call▁begin｜>",
     "<｜tool▁call▁end｜>", "<｜tool▁sep｜>",
     // Gemma 4
     "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|\"|>",
     // GLM
     "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>",
     // Granite and LFM
     "<|tool_call|>", "<|tool_call_start|>", "<|tool_call_end|>",
     // Kimi
     "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", "<|tool_call_begin|>",
     "<|tool_call_argument_begin|>",
     // Seed and MiniMax
     "<seed:think>", "</seed:think>", "<seed:tool_call>", "</seed:tool_call>",
     "<minimax:tool_call>", "</minimax:tool_call>",
     // Command R
     "<|START_THINKING|>", "<|END_THINKING|>", "<|START_ACTION|>", "<|END_ACTION|>"});

// These look like plain text, and a template that builds them from pieces does not mention them.
constexpr auto kTurnMarkers =
    std::to_array<std::string_view>({"<start_of_turn>", "<end_of_turn>", "[INST]", "[/INST]",
                                     "<tool_response>", "</tool_response>"});

// SentencePiece's BOS and EOS, which Phi-3 does not flag. Gemma has the same texts as HTML tags.
bool is_sentence_mark(Token token, std::string_view text) {
  return (token == 1 && text == "<s>") || (token == 2 && text == "</s>");
}

bool is_structure(std::string_view text, const ChatTemplate* chat_template) {
  const auto within = [&](std::string_view open, std::string_view close) {
    return text.size() > open.size() + close.size() && text.starts_with(open) &&
           text.ends_with(close);
  };
  // Gemma 4 opens with <|turn> and closes with <turn|>.
  if (within("<|", ">") || within("<", "|>") || within("<｜", "｜>")) return true;
  if (std::ranges::count(kTurnMarkers, text) > 0) return true;
  return (within("<", ">") || within("[", "]")) && chat_template && chat_template->mentions(text);
}

}  // namespace

std::vector<Origin> find_spellers(const Tokenizer& tokenizer, const ChatTemplate* chat_template) {
  std::vector<Origin> spellers(tokenizer.size(), Origin::kInput);
  for (const Token token : tokenizer.added_tokens()) {
    const std::string text = tokenizer.token_bytes(token, true);
    if (std::ranges::count(kReplyMarkers, text) > 0) {
      spellers[token] = Origin::kAssistant;
    } else if (tokenizer.is_special(token) || token == tokenizer.eos() ||
               is_sentence_mark(token, text) || is_structure(text, chat_template)) {
      spellers[token] = Origin::kTemplate;
    }
  }
  return spellers;
}

}  // namespace pd
