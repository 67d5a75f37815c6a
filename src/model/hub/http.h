#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"
#include "model/hub/hub.h"

namespace pd::hub {

// A failure that another try may get past.
class TransientError : public Error {
 public:
  explicit TransientError(const std::string& message, std::chrono::seconds asked_wait = {})
      : Error(message), asked_wait_(asked_wait) {}

  std::chrono::seconds asked_wait() const { return asked_wait_; }  // by the server, or 0

 private:
  std::chrono::seconds asked_wait_;
};

// No server has answered yet, so there is likely no network, and no use in waiting long.
class UnreachableError : public TransientError {
 public:
  using TransientError::TransientError;
};

struct Response {
  long status = 0;
  std::map<std::string, std::string> headers;  // by lower-case name
  std::string redirect;                        // an absolute address, or ""
  bool from_hub = false;                       // and not from another host it redirected to

  std::string header(const std::string& name) const;  // "" if it is absent
  // How long it asks us to wait, by Retry-After or else, in a 429, by RateLimit; 0 if it does not.
  std::chrono::seconds asked_wait() const;
};

struct Request {
  std::string url;
  bool head = false;
  std::uint64_t offset = 0;          // asks for the body from this byte on
  std::optional<std::uint64_t> end;  // and only up to this one
  // Gets the body of a 2xx response piece by piece, and an empty piece now and then while the
  // server is silent. It may throw.
  std::function<void(const Response&, std::string_view)> on_body;
  // Sees each redirect, and says whether to follow it. Without it, all are followed.
  std::function<bool(const Response&)> follow;
};

// Makes requests one at a time, reusing connections. The token goes only to the scheme, host and
// port of the endpoint. If that refuses it, it is left out from then on, since public models need
// none.
class Http {
 public:
  explicit Http(const HubSettings& settings);  // `settings` must outlive this.

  // The last response, whatever its status. Throws TransientError or Error if none arrives whole.
  Response send(const Request& request);

  bool token_refused() const { return token_refused_; }

 private:
  struct Cleanup {
    void operator()(void* curl) const;
  };

  Response send_once(const Request& request, const std::string& url);

  const HubSettings& settings_;
  std::string hub_origin_;
  std::unique_ptr<void, Cleanup> curl_;
  bool answered_ = false;  // by any server, ever
  bool token_refused_ = false;
};

// Percent-encodes a path, keeping its slashes.
std::string escape_path(std::string_view path);

}  // namespace pd::hub
