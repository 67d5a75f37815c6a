#pragma once

#include <string_view>

#include "server/fields.h"

namespace pd::server {

// For a field that we cannot honour. `harmless` lists, in JSON, the values that ask for nothing.
void refuse_unless(const Field& field, std::string_view harmless = "[]");

// Does that for each field of OpenAI, vLLM and llama.cpp that would change the answer, and that no
// route honours.
void refuse_unsupported_fields(const Field& body);

}  // namespace pd::server
