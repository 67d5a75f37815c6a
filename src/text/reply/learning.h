#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>

#include "base/json.h"
#include "text/reply/syntax.h"

namespace pd {

// A conversation as a template writes it, with or without a generation prompt; none if it fails.
using Render = std::function<std::optional<std::string>(OrderedJson conversation, bool to_go_on)>;

// The tools of the conversations below.
OrderedJson probe_tools();
// A call to one of them, with an id of nine characters.
OrderedJson probe_call(int index, OrderedJson arguments);

// Renders answers, thoughts and calls, and looks at what surrounds each part. The result has calls
// only if it reads them back as they were. `ends` are the texts of the tokens that end a turn.
ReplySyntax learn_syntax(const Render& render, std::span<const std::string> ends);

}  // namespace pd
