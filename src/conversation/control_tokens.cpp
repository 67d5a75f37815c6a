#include "conversation/control_tokens.h"

#include <algorithm>
#include <array>

#include "text/reply/tool_style.h"

namespace pd {
namespace {

// Beside kMarkers, what models write inside their own turn. None of these opens or ends a turn.
constexpr std::array<std::string_view, 9> kOtherReplyMarkers = {"[THINK]",
                                                                "[/THINK]",
                                                                "[ARGS]",
                                                                "[CALL_ID]",
                                                                "<｜tool▁calls▁begin｜>",
                                                                "<｜tool▁calls▁end｜>",
                                                                "<｜tool▁call▁begin｜>",
                                                                "<｜tool▁call▁end｜>",
                                                                "<｜tool▁sep｜>"};

bool is_structure(std::string_view text, const ChatTemplate* chat_template) {
  const auto within = [&](std::string_view open, std::string_view close) {
    return text.size() > open.size() + close.size() && text.starts_with(open) &&
           text.ends_with(close);
  };
  if (within("<|", "|>") || within("<｜", "｜>")) return true;
  return (within("<", ">") || within("[", "]")) && chat_template && chat_template->mentions(text);
}

}  // namespace

std::vector<Origin> find_spellers(const Tokenizer& tokenizer, const ChatTemplate* chat_template) {
  std::vector<Origin> spellers(tokenizer.size(), Origin::kInput);
  for (const Token token : tokenizer.added_tokens()) {
    const std::string text = tokenizer.token_bytes(token, true);
    if (std::ranges::count(kMarkers, text) + std::ranges::count(kOtherReplyMarkers, text) > 0) {
      spellers[token] = Origin::kAssistant;
    } else if (tokenizer.is_special(token) || is_structure(text, chat_template)) {
      spellers[token] = Origin::kTemplate;
    }
  }
  return spellers;
}

}  // namespace pd
