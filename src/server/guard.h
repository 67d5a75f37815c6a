#pragma once

#include <string>
#include <string_view>

#include "server/http.h"
#include "server/options.h"

// Who may use the server.
namespace pd::server {

// `host` is a name or an address, without a port.
bool is_loopback(std::string_view host);

// Throws ApiError for a foreign Host on loopback, or a web page's request from an origin that is
// not allowed. Returns the origin that must be named in the response, or "".
std::string check_origin(const HttpRequest& request, const ServerOptions& options);

// Throws ApiError unless the request has the key, or none is needed.
void check_key(const HttpRequest& request, const ServerOptions& options);

HttpResponse preflight_response(const HttpRequest& request);

}  // namespace pd::server
