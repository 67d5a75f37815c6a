#include "conversation/call_grammar.h"

namespace pd {
namespace {

// Trying a tool's schema costs as much as enforcing it, so only so many are tried.
constexpr int kMaxTrials = 128;

bool can_enforce(const Tool& tool, const ReplySyntax& syntax) {
  try {
    return Grammar::tool_calls(syntax, OrderedJson::array({tool.definition}), false).is_exact();
  } catch (const UsageError&) {
    return false;
  }
}

}  // namespace

std::optional<Grammar> answer_grammar(const Chat& chat, const Dialect& dialect, bool continues) {
  const ReplySyntax& syntax = *dialect.syntax();
  std::optional<Grammar> answer = chat.constraint;
  if (answer && !continues) answer = answer->as_answer(syntax);
  OrderedJson tools = OrderedJson::array();
  bool any_strict = dialect.is_generic();
  int trials = 0;
  for (const Tool& tool : chat.tools) {
    if (!tool.callable) continue;
    const bool strict = chat.must_call || tool.strict == Tool::Strict::kYes ||
                        ((tool.strict == Tool::Strict::kIfPossible || dialect.is_generic()) &&
                         ++trials <= kMaxTrials && can_enforce(tool, syntax));
    any_strict |= strict;
    tools.push_back(tool.definition);
    if (!strict) tools.back()["function"]["parameters"] = {{"type", "object"}};
  }
  if (tools.empty()) return answer;
  try {
    if (chat.must_call) return Grammar::tool_calls(syntax, tools, chat.several_calls);
    if (answer) {
      return Grammar::either(*answer, Grammar::tool_calls(syntax, tools, chat.several_calls));
    }
    if (!any_strict && chat.several_calls && tools.size() == chat.tools.size()) return std::nullopt;
    return Grammar::text_or_tool_calls(syntax, tools, chat.several_calls);
  } catch (const UsageError& error) {
    throw ChatError("tools", fmt::format("cannot be enforced: {}", error.what()));
  }
}

}  // namespace pd
