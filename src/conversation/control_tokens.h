#pragma once

#include <vector>

#include "text/chat/chat_template.h"
#include "text/tokenizer/tokenizer.h"

namespace pd {

// Who may spell each token in a chat prompt, as EncodeRules::spellers. Control tokens are the
// special ones, and the added ones that give a prompt its structure, such as <tool_response>. Other
// added tokens, such as runs of spaces and HTML tags, are text. `chat_template` may be null.
std::vector<Origin> find_spellers(const Tokenizer& tokenizer, const ChatTemplate* chat_template);

}  // namespace pd
