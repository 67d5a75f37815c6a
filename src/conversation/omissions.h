#pragma once

#include <string>
#include <vector>

#include "base/json.h"
#include "text/chat/chat_template.h"

namespace pd {

// Finds the parts of a conversation that the template has no place for, by rendering it again with
// a numbered tag for each text and each call. Throws ChatError for the first. Several templates
// leave out what the assistant said beside a call, and for that it only returns a note.
std::vector<std::string> check_omissions(const ChatTemplate& chat_template,
                                         OrderedJson conversation);

}  // namespace pd
