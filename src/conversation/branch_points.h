#pragma once

#include <span>
#include <vector>

#include "conversation/prompter.h"

namespace pd {

// Where, in a chat's prompt of `ids`, the prompts that are likely to follow will part from it:
// - at the user's next message, since a template may then rewrite the answers to the last one;
// - in a new conversation with the same system message and tools;
// - and after an edit of the user's last message.
// Each is learned from the template itself, by rendering such a chat. One that it refuses is left
// out.
std::vector<int> find_branch_points(const Prompter& prompter, const Chat& chat,
                                    std::span<const Token> ids);

}  // namespace pd
