#pragma once

#include <string_view>

#include "text/chat/jinja/syntax.h"

namespace pd::jinja {

// The tree of a template, which is valid UTF-8. Throws Error, naming the line, for bad syntax and
// for what is not supported.
Node parse(std::string_view source);

}  // namespace pd::jinja
