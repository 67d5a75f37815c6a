#pragma once

#include <optional>

#include "server/fields.h"
#include "text/grammar/grammar.h"

namespace pd::server {

// What the answer's text is held to, in OpenAI's, vLLM's or llama.cpp's spelling. Throws ApiError.
std::optional<Grammar> read_constraint(const Field& body);

// One object with a `type`, and a `schema` in or below it.
std::optional<Grammar> read_response_format(const Field& format);

}  // namespace pd::server
