#pragma once

#include <string>
#include <string_view>

#include "text/chat/jinja/value.h"

// The three kinds of format string that a template can fill in.
namespace pd::jinja {

// Python's `format % values`, where `values` is a tuple, a dict or one value.
std::string format_percent(std::string_view format, const Value& values, Budget& budget);

// Python's str.format, for the fields {}, {0} and {name}.
std::string format_braces(std::string_view format, const Arguments& arguments, Budget& budget);

// Python's datetime.now().strftime.
std::string format_now(std::string_view format, Budget& budget);

}  // namespace pd::jinja
