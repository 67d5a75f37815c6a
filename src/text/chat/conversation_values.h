#pragma once

#include "base/json.h"
#include "text/chat/jinja/value.h"

namespace pd {

// A conversation, as ChatTemplate::render takes it, turned into a template's variables. Each string
// is marked with its origin.
struct ConversationValues {
  explicit ConversationValues(const OrderedJson& conversation);  // Throws Error if it is malformed.

  jinja::NamedValues variables;
  bool has_tools = false;
  bool continues = false;  // the last message is left open, and a tag stands where it ends
};

// The prompt up to that tag. Throws Error if the template did not write it.
MarkedText up_to_continuation(const MarkedText& prompt);

}  // namespace pd
