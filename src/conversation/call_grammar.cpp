#include "conversation/call_grammar.h"

namespace pd {
namespace {

// Trying a tool's schema costs as much as enforcing it, so only so many are tried.
constexpr int kMaxTrials = 128;

bool can_enforce(const Tool& tool, ToolStyle style) {
  try {
    Grammar::tool_calls(style, OrderedJson::array({tool.definition}), false);
    return true;
  } catch (const UsageError&) {
    return false;
  }
}

}  // namespace

std::optional<Grammar> answer_grammar(const Chat& chat, ToolStyle style) {
  OrderedJson tools = OrderedJson::array();
  bool any_strict = false;
  int trials = 0;
  for (const Tool& tool : chat.tools) {
    if (!tool.callable) continue;
    const bool strict = chat.must_call || tool.strict == Tool::Strict::kYes ||
                        (tool.strict == Tool::Strict::kIfPossible && ++trials <= kMaxTrials &&
                         can_enforce(tool, style));
    any_strict |= strict;
    tools.push_back(tool.definition);
    if (!strict) tools.back()["function"]["parameters"] = {{"type", "object"}};
  }
  if (tools.empty()) return chat.constraint;
  try {
    if (chat.must_call) return Grammar::tool_calls(style, tools, chat.several_calls);
    if (chat.constraint) {
      return Grammar::either(*chat.constraint,
                             Grammar::tool_calls(style, tools, chat.several_calls));
    }
    if (!any_strict && chat.several_calls && tools.size() == chat.tools.size()) return std::nullopt;
    return Grammar::text_or_tool_calls(style, tools, chat.several_calls);
  } catch (const UsageError& error) {
    throw ChatError("tools", fmt::format("cannot be enforced: {}", error.what()));
  }
}

}  // namespace pd
