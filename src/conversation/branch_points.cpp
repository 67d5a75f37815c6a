#include "conversation/branch_points.h"

#include <algorithm>

#include "scheduler/prefix_cache.h"

namespace pd {
namespace {

// The chat up to one of its turns, whose text now begins differently.
Chat with_other_text(Chat chat, std::size_t turn) {
  chat.turns.resize(turn + 1);
  std::string& text = chat.turns.back().content;
  text = text.starts_with('?') ? "Other" : "?";
  return chat;
}

}  // namespace

std::vector<int> find_branch_points(const Prompter& prompter, const Chat& chat,
                                    std::span<const Token> ids) {
  std::vector<int> points;
  const auto probe = [&](Chat other) {
    other.variables.erase("continue_final_message");
    try {
      points.push_back(common_length(prompter.encode_chat(prompter.render(other)).ids, ids));
    } catch (const Error&) {
      return;  // a checkpoint only saves time
    }
  };

  Chat later = chat;
  if (chat.turns.back().role != "assistant") later.turns.push_back({"assistant", "Done."});
  later.turns.push_back({"user", "Next."});
  probe(std::move(later));

  std::vector<std::size_t> questions;
  for (std::size_t turn = 0; turn < chat.turns.size(); ++turn) {
    if (chat.turns[turn].role == "user") questions.push_back(turn);
  }
  if (!questions.empty()) probe(with_other_text(chat, questions.front()));
  if (questions.size() > 1) probe(with_other_text(chat, questions.back()));
  return points;
}

}  // namespace pd
