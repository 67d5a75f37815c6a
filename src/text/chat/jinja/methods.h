#pragma once

#include <string_view>

#include "text/chat/jinja/value.h"

// The methods of Python's strings, lists and dicts. Those that change their receiver do not exist,
// as in the sandbox that transformers uses.
namespace pd::jinja {

bool has_method(const Value& receiver, std::string_view name);

// Throws Error if there is no such method, or if the arguments do not suit it.
Value call_method(const Value& receiver, std::string_view name, const Arguments& arguments,
                  Budget& budget);

}  // namespace pd::jinja
