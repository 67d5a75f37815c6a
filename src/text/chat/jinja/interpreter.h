#pragma once

#include "text/chat/jinja/syntax.h"

namespace pd::jinja {

// Runs a parsed template. Of variables with one name, the last counts. Threads may share both
// arguments. Throws Raised for raise_exception, and otherwise Error, naming the line.
MarkedText render(const Node& root, const NamedValues& variables);

}  // namespace pd::jinja
