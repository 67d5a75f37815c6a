#include "server/guard.h"

#include <arpa/inet.h>

#include <algorithm>
#include <array>

#include "base/utf8.h"
#include "server/api_error.h"

namespace pd::server {
namespace {

std::string_view without_port(std::string_view authority) {
  if (authority.starts_with('[')) return authority.substr(1, authority.find(']') - 1);
  return authority.substr(0, authority.find(':'));
}

// What a container or a virtual machine calls its host. `.internal` is kept out of the public DNS,
// so no page from outside can have such a name. A company's own DNS can give others to anyone.
bool names_a_containers_host(std::string_view host) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"host.docker.internal", "gateway.docker.internal", "host.containers.internal",
       "host.lima.internal", "host.rancher-desktop.internal", "host.orb.internal",
       "host.minikube.internal", "host.k3d.internal"});
  return std::ranges::count(kNames, lower_case(host)) > 0;
}

// How long it takes tells nothing of where the two differ.
bool same_secret(std::string_view given, std::string_view secret) {
  std::size_t difference = given.size() ^ secret.size();
  for (std::size_t i = 0; i < given.size(); ++i) {
    difference |= static_cast<unsigned char>(given[i] ^ secret[i % secret.size()]);
  }
  return difference == 0;
}

}  // namespace

bool is_loopback(std::string_view host) {
  const std::string name = lower_case(host);
  in_addr v4 = {};
  in6_addr v6 = {};
  if (::inet_pton(AF_INET, name.c_str(), &v4) == 1) return ntohl(v4.s_addr) >> 24 == 127;
  if (::inet_pton(AF_INET6, name.c_str(), &v6) == 1) return IN6_IS_ADDR_LOOPBACK(&v6);
  return name == "localhost" || name.ends_with(".localhost");
}

std::string check_origin(const HttpRequest& request, const ServerOptions& options) {
  // A page could otherwise point a name of its own at this machine, and pass for the same origin.
  const std::string host = request.header("Host");
  const std::string_view name = without_port(host);
  if (is_loopback(options.host) && !host.empty() && !is_loopback(name) &&
      !names_a_containers_host(name)) {
    throw ApiError(403,
                   "this server answers only to localhost; start it with --host to change that");
  }
  std::string origin = request.header("Origin");
  if (origin.empty() || origin == "http://" + host || origin == "https://" + host) return "";
  for (const std::string& allowed : options.allowed_origins) {
    if (allowed == "*" || lower_case(allowed) == lower_case(origin)) return origin;
  }
  throw ApiError(403, "pages of other origins may not use this server; see --allow-origin");
}

void check_key(const HttpRequest& request, const ServerOptions& options) {
  if (options.api_key.empty()) return;
  constexpr std::string_view kScheme = "bearer ";
  const std::string given = request.header("Authorization");
  const bool is_bearer =
      lower_case(given).starts_with(kScheme) &&
      same_secret(std::string_view(given).substr(kScheme.size()), options.api_key);
  if (!is_bearer && !same_secret(request.header("x-api-key"), options.api_key)) {
    throw ApiError(401, "the API key is missing or wrong; send it as `Authorization: Bearer KEY`",
                   "", "invalid_api_key");
  }
}

HttpResponse preflight_response(const HttpRequest& request) {
  return {.status = 204,
          .headers = {
              {"Access-Control-Allow-Methods", "GET, POST, DELETE"},
              {"Access-Control-Allow-Headers", request.header("Access-Control-Request-Headers")},
              {"Access-Control-Max-Age", "600"}}};
}

}  // namespace pd::server
