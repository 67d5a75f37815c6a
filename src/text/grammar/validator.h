#pragma once

#include <optional>
#include <string>

#include "text/grammar/schema.h"

namespace pd::grammar {

// Where a value breaks a schema, as "'uniqueItems' at #/properties/a"; none if it satisfies it. As
// the standard has it by default, formats are not looked at. Adds its work to `steps`, and throws
// UsageError once they are too many.
std::optional<std::string> find_breach(const Schema& schema, const OrderedJson& value,
                                       std::size_t& steps);

}  // namespace pd::grammar
