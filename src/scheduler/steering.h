#pragma once

#include <span>

#include "scheduler/request.h"

// From a request's biases, penalties and guide to the edits that a runner applies.
namespace pd {

// Whether the edits depend on the answer so far. If so, each step must wait for the token before.
bool edits_follow_answer(const Request& request);

// For the token after `answer`. It moves the guide on by the answer's last token, so call it once
// for each length of the answer, from none. Throws what the guide throws.
LogitEdits edits_for(const Request& request, std::span<const Token> answer);

}  // namespace pd
