#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// HTTP/1.1, with a thread for each connection. It knows nothing of the API.
namespace pd::server {

inline constexpr std::size_t kMaxBodyBytes = 16 << 20;

struct HttpRequest {
  std::string method;  // HEAD arrives as GET
  std::string path;
  // These hold until the response has been sent, streamed or not.
  std::function<std::string(const char* name)> header;  // "" if it is absent
  std::function<std::string()> read_body;  // once; throws ApiError if it is too large or cut short
  std::function<bool()> client_left;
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
  HttpServer(const std::string& host, int port, int max_connections, Handler handler);
  ~HttpServer();  // Waits for the handlers and streams that are running.

  int port() const { return port_; }

 private:
  struct State;
  std::unique_ptr<State> state_;
  int port_;
};

}  // namespace pd::server
