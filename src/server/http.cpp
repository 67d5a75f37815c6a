#include "server/http.h"

#define CPPHTTPLIB_LISTEN_BACKLOG 1024
#include <httplib.h>

#include "server/api_error.h"
#include "server/listener.h"

namespace pd::server {
namespace {

// One request on a connection, as the library reads and writes it.
class Exchange final : public httplib::Stream {
 public:
  Exchange(Connection& client, bool server_is_full) : connection(client), full(server_is_full) {}

  ssize_t read(char* out, std::size_t size) override { return connection.read(out, size); }
  ssize_t write(const char* bytes, std::size_t size) override {
    return connection.write({bytes, size});
  }
  socket_t socket() const override { return connection.socket(); }
  bool is_readable() const override { return !connection.unread().empty(); }
  // Reads and writes do their own waiting, and the rest is of no use to us.
  bool wait_readable() const override { return true; }
  bool wait_writable() const override { return true; }
  void get_remote_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
  void get_local_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
  time_t duration() const override { return 0; }

  Connection& connection;
  bool full;
};

// The library does not tell a handler which stream its request came from.
thread_local Exchange* this_exchange = nullptr;

ApiError body_too_large() {
  return {413, fmt::format("the body is over the limit of {} MiB", kMaxBodyBytes >> 20)};
}

std::size_t most_body_bytes(const httplib::Request& request) {
  if (request.has_header("Transfer-Encoding")) return kMaxBodyBytes;
  return request.get_header_value_u64("Content-Length");
}

std::string read_body(const httplib::Request& request, const httplib::Response& response,
                      const httplib::ContentReader& reader) {
  if (request.is_multipart_form_data()) throw ApiError(415, "send the body as JSON, not as a form");
  if (most_body_bytes(request) > kMaxBodyBytes) throw body_too_large();
  std::string body;
  const bool whole = reader([&](const char* bytes, std::size_t size) {
    body.append(bytes, size);
    return body.size() <= kMaxBodyBytes;
  });
  if (body.size() > kMaxBodyBytes || response.status == 413) throw body_too_large();
  if (response.status == 415) throw ApiError(415, "send the body without compression");
  const Connection::Reading reading = this_exchange->connection.reading();
  if (reading == Connection::Reading::kStopped) throw ApiError(503, "the server is shutting down");
  if (reading == Connection::Reading::kTooSlow) {
    throw ApiError(408, "the body came too slowly; send the request again");
  }
  if (!whole) throw ApiError(400, "the body was cut short");
  return body;
}

void send(HttpResponse from, httplib::Response& to) {
  to.status = from.status;
  for (const auto& [name, value] : from.headers) to.set_header(name, value);
  if (!from.stream) return to.set_content(std::move(from.body), from.content_type);
  to.set_chunked_content_provider(
      from.content_type, [stream = std::move(from.stream)](std::size_t, httplib::DataSink& sink) {
        try {
          // To the library, an empty piece is the end.
          stream([&](std::string_view bytes) {
            return bytes.empty() || sink.write(bytes.data(), bytes.size());
          });
        } catch (const std::exception&) {
          return false;
        }
        sink.done();
        return true;
      });
}

// The library parses and formats; the connections are the Listener's. Routes of the library's own
// would be regular expressions, which a long path can overflow. Making one has SIGPIPE ignored.
class Router : public httplib::Server {
 public:
  explicit Router(HttpServer::Handler handler) : handler_(std::move(handler)) {
    set_pre_routing_handler([this](const httplib::Request& request, httplib::Response& response) {
      if (this_exchange->full && request.path != "/health") {
        send(error_response(server_full()), response);
      } else if (request.method == "POST" && request.path.size() <= kMaxPathBytes) {
        return HandlerResponse::Unhandled;
      } else {
        answer(request, response, [] { return std::string(); }, 0);
      }
      return HandlerResponse::Handled;
    });
    // Only a route can read a body.
    Post("[^]*", [this](const httplib::Request& request, httplib::Response& response,
                        const httplib::ContentReader& reader) {
      const std::size_t bytes = most_body_bytes(request);
      answer(
          request, response, [&] { return read_body(request, response, reader); },
          bytes <= kMaxBodyBytes ? bytes : 0);
    });
    set_error_handler([](const httplib::Request&, httplib::Response& response) {
      if (!response.body.empty()) return HandlerResponse::Unhandled;
      response.headers.erase("Content-Type");
      send(error_response(response.status == 413
                              ? body_too_large()
                              : ApiError(response.status, "the request is not well-formed HTTP")),
           response);
      return HandlerResponse::Handled;
    });
    // Or the library would keep the thread, to wait for a body that nobody wants.
    set_post_routing_handler([](const httplib::Request&, const httplib::Response& response) {
      if (response.get_header_value("Connection") == "close")
        this_exchange->connection.read_no_more();
    });
  }

  // Once it is bound. The library keeps the number, since it streams nothing without one.
  Descriptor take_socket() const { return Descriptor(svr_sock_); }

  // A Listener::Serve.
  bool serve(Connection& connection, bool full) {
    Exchange exchange(connection, full);
    this_exchange = &exchange;
    bool closed = false;
    const bool sent = process_request(exchange, "", 0, "", 0, full, closed, prepare);
    this_exchange = nullptr;
    return sent && !closed && connection.reading() == Connection::Reading::kOpen;
  }

 private:
  static constexpr std::size_t kMaxPathBytes = 200;

  static void prepare(httplib::Request& request) {
    // A range of a reply that is made afresh each time would mean nothing.
    request.ranges.clear();
    // With neither there is no body, but the library would read one until the client closes.
    if (!request.has_header("Content-Length") && !request.has_header("Transfer-Encoding")) {
      request.set_header("Content-Length", "0");
    }
  }

  void answer(const httplib::Request& request, httplib::Response& response,
              std::function<std::string()> body, std::size_t body_bytes) const {
    send(
        handler_({.method = request.method == "HEAD" ? "GET" : request.method,
                  .path = request.path,
                  .header = [&request](const char* name) { return request.get_header_value(name); },
                  .read_body = std::move(body),
                  .client_left = request.is_connection_closed,
                  .body_bytes = body_bytes}),
        response);
  }

  HttpServer::Handler handler_;
};

}  // namespace

struct HttpServer::State {
  explicit State(Handler handler) : server(std::move(handler)) {}

  Router server;
  std::optional<Listener> listener;
};

HttpServer::HttpServer(const std::string& host, int port, int max_connections, Handler handler,
                       const HttpTimeouts& timeouts)
    : state_(std::make_unique<State>(std::move(handler))), port_(port) {
  Router& server = state_->server;
  // The default, SO_REUSEPORT, lets a second server share the port unnoticed.
  server.set_socket_options([](socket_t socket) {
    const int on = 1;
    ::setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  });
  // The last two only fill in the Keep-Alive header.
  server.set_payload_max_length(kMaxBodyBytes)
      .set_keep_alive_timeout(timeouts.idle)
      .set_keep_alive_max_count(SIZE_MAX / 2);

  errno = 0;
  if (port == 0) {
    port_ = server.bind_to_any_port(host);
  } else if (!server.bind_to_port(host, port)) {
    port_ = -1;
  }
  if (port_ < 0 && errno == EADDRINUSE) {
    fail("port {} on {} is in use; stop what has it, or choose another with --port", port, host);
  }
  if (port_ < 0) {
    fail("cannot listen on {} port {} ({}); check --host and --port", host, port,
         errno == EACCES ? "permission denied" : "not an address of this machine");
  }
  state_->listener.emplace(
      server.take_socket(), max_connections, timeouts,
      [&server](Connection& connection, bool full) { return server.serve(connection, full); });
}

HttpServer::~HttpServer() = default;

std::string base64(const std::string& bytes) { return httplib::detail::base64_encode(bytes); }

}  // namespace pd::server
