#pragma once

#include <optional>

#include "server/fields.h"
#include "text/grammar/grammar.h"

namespace pd::server {

// What the answer's text is held to, in OpenAI's, vLLM's or llama.cpp's spelling. Throws ApiError.
std::optional<Grammar> read_constraint(const Field& body);

}  // namespace pd::server
