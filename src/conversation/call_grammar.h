#pragma once

#include <optional>

#include "conversation/chat.h"
#include "text/reply/dialect.h"

namespace pd {

// What the answer to `chat` may be, with its constraint and its calls; none if it may be anything.
// A tool's schema is enforced if the call is forced or the tool is strict, and where possible if
// the model has never learnt the format. With `continues`, the answer has begun. Throws ChatError.
std::optional<Grammar> answer_grammar(const Chat& chat, const Dialect& dialect, bool continues);

}  // namespace pd
