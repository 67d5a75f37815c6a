#pragma once

#include <optional>
#include <string_view>

#include "server/http.h"

namespace pd::server {

// The chat page at "/", or a file that it loads. They are the same for everyone, and need no key.
std::optional<HttpResponse> page_response(std::string_view path);

}  // namespace pd::server
