#pragma once

#include <string_view>

#include "text/chat/jinja/value.h"

// What Jinja calls tests: `value is name(arguments)`.
namespace pd::jinja {

// Throws Error, naming it, unless there is such a test.
void require_test(std::string_view name);

bool apply_test(std::string_view name, const Value& value, const Arguments& arguments,
                Budget& budget);

}  // namespace pd::jinja
