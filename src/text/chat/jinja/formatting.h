#pragma once

#include <string>
#include <string_view>

#include "text/chat/jinja/value.h"

// The three kinds of format string that a template can fill in.
namespace pd::jinja {

// Python's `format % values`, where `values` is a tuple, a dict or one value.
MarkedText format_percent(const MarkedText& whole, const Value& values, Budget& budget);

// Python's str.format, for the fields {}, {0} and {name}.
MarkedText format_braces(const MarkedText& whole, const Arguments& arguments, Budget& budget);

// Python's datetime.now().strftime.
std::string format_now(std::string_view format, Budget& budget);

}  // namespace pd::jinja
