#pragma once

#include <optional>

#include "conversation/chat.h"

namespace pd {

// What the answer to `chat` may be, with its constraint and its calls; none if it may be anything.
// A tool's schema is enforced if the call is forced or the tool is strict. Throws ChatError.
std::optional<Grammar> answer_grammar(const Chat& chat, ToolStyle style);

}  // namespace pd
