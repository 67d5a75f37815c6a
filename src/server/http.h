#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// HTTP/1.1, with a thread for each request. Of the API it knows only that /health is urgent.
namespace pd::server {

inline constexpr std::size_t kMaxBodyBytes = 16 << 20;
inline constexpr std::size_t kMaxHeadBytes = 64 << 10;
inline constexpr std::size_t kLeastBodyRate = 4 << 10;  // bytes a second

// How long a client is waited for.
struct HttpTimeouts {
  // Between requests; longer than routers keep an idle connection.
  std::chrono::milliseconds idle = std::chrono::seconds(75);
  // For a first byte, for the rest of a head, and for a body that has fallen behind kLeastBodyRate.
  std::chrono::milliseconds request = std::chrono::seconds(30);
  // To take any more of a response.
  std::chrono::milliseconds write = std::chrono::seconds(60);
};

struct HttpRequest {
  std::string method;  // HEAD arrives as GET
  std::string path;
  // These hold until the response has been sent, streamed or not.
  std::function<std::string(const char* name)> header;  // "" if it is absent
  // Once, and only before the handler returns. Throws ApiError if the body is too large, too slow
  // or cut short. The time before the call does not count against the client.
  std::function<std::string()> read_body;
  std::function<bool()> client_left;
  // The most that read_body will take in: kMaxBodyBytes for a body that comes in chunks, and 0 for
  // one that it will refuse unread.
  std::size_t body_bytes = 0;
};

// Returns false once the client is gone.
using HttpWrite = std::function<bool(std::string_view bytes)>;

struct HttpResponse {
  int status = 200;
  std::string content_type = "application/json";
  std::string body;
  // In place of a body. It may be destroyed without a call. If it throws, the connection is cut.
  std::function<void(const HttpWrite&)> stream;
  std::vector<std::pair<std::string, std::string>> headers;
};

class HttpServer {
 public:
  using Handler = std::function<HttpResponse(const HttpRequest&)>;  // It must not throw.

  // Listens at once; port 0 is any free one. Throws Error if the address cannot be had.
  // At `max_connections` the longest-idle one is closed. If all are busy, a request gets a 503,
  // unless it is for /health.
  HttpServer(const std::string& host, int port, int max_connections, Handler handler,
             const HttpTimeouts& timeouts = {});
  // Waits for the handlers and streams that are running, but not for their clients: reads fail, and
  // so do writes that are not taken within moments.
  ~HttpServer();

  int port() const { return port_; }

 private:
  struct State;
  std::unique_ptr<State> state_;
  int port_;
};

std::string base64(const std::string& bytes);

}  // namespace pd::server
