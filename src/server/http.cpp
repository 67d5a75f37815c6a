#include "server/http.h"

#define CPPHTTPLIB_LISTEN_BACKLOG 1024
#include <httplib.h>

#include <future>
#include <list>

#include "server/responses.h"

namespace pd::server {
namespace {

using namespace std::chrono_literals;

// The library's own pool is small, and each stream would hold one of its threads.
class ThreadForEach final : public httplib::TaskQueue {
 public:
  explicit ThreadForEach(int limit) : limit_(limit) {}

  bool enqueue(std::function<void()> connection) override {
    running_.remove_if([](auto& done) { return done.wait_for(0s) == std::future_status::ready; });
    if (running_.size() >= limit_) return false;
    try {
      running_.push_back(std::async(std::launch::async, std::move(connection)));
    } catch (const std::system_error&) {
      return false;
    }
    return true;
  }
  void shutdown() override { running_.clear(); }

 private:
  std::size_t limit_;
  std::list<std::future<void>> running_;
};

std::string read_body(const httplib::Request& request, const httplib::Response& response,
                      const httplib::ContentReader& reader) {
  if (request.is_multipart_form_data()) throw ApiError(415, "send the body as JSON, not as a form");
  std::string body;
  const bool whole = reader([&](const char* bytes, std::size_t size) {
    body.append(bytes, size);
    return body.size() <= kMaxBodyBytes;
  });
  if (body.size() > kMaxBodyBytes || response.status == 413) {
    throw ApiError(413, fmt::format("the body is over the limit of {} MiB", kMaxBodyBytes >> 20));
  }
  if (response.status == 415) throw ApiError(415, "send the body without compression");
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

// Routes of the library's own would be regular expressions, which a long path can overflow.
class Router : public httplib::Server {
 public:
  explicit Router(HttpServer::Handler handler) : handler_(std::move(handler)) {
    set_pre_routing_handler([this](const httplib::Request& request, httplib::Response& response) {
      // A range of a reply that is made afresh each time would mean nothing.
      const_cast<httplib::Request&>(request).ranges.clear();
      if (request.method == "POST" && request.path.size() <= kMaxPathBytes) {
        return HandlerResponse::Unhandled;
      }
      answer(request, response, [] { return std::string(); });
      return HandlerResponse::Handled;
    });
    // Only a route can read a body.
    Post("[^]*", [this](const httplib::Request& request, httplib::Response& response,
                        const httplib::ContentReader& reader) {
      answer(request, response, [&] { return read_body(request, response, reader); });
    });
    set_error_handler([](const httplib::Request&, httplib::Response& response) {
      if (!response.body.empty()) return HandlerResponse::Unhandled;
      const std::string cause =
          response.status == 413
              ? fmt::format("the body is over the limit of {} MiB", kMaxBodyBytes >> 20)
              : "the request is not well-formed HTTP";
      response.headers.erase("Content-Type");
      send(error_response(ApiError(response.status, cause)), response);
      return HandlerResponse::Handled;
    });
  }

 private:
  static constexpr std::size_t kMaxPathBytes = 200;

  void answer(const httplib::Request& request, httplib::Response& response,
              std::function<std::string()> body) const {
    send(
        handler_({.method = request.method == "HEAD" ? "GET" : request.method,
                  .path = request.path,
                  .header = [&request](const char* name) { return request.get_header_value(name); },
                  .read_body = std::move(body),
                  .client_left = request.is_connection_closed}),
        response);
  }

  HttpServer::Handler handler_;
};

}  // namespace

struct HttpServer::State {
  explicit State(Handler handler) : server(std::move(handler)) {}

  Router server;
  std::thread listener;
};

HttpServer::HttpServer(const std::string& host, int port, int max_connections, Handler handler)
    : state_(std::make_unique<State>(std::move(handler))), port_(port) {
  Router& server = state_->server;
  server.new_task_queue = [max_connections] { return new ThreadForEach(max_connections); };
  // The default, SO_REUSEPORT, lets a second server share the port unnoticed.
  server.set_socket_options([](socket_t socket) {
    const int on = 1;
    ::setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  });
  server.set_tcp_nodelay(true)
      .set_payload_max_length(kMaxBodyBytes)
      .set_read_timeout(30s)
      .set_write_timeout(60s)
      .set_keep_alive_timeout(75s)  // longer than routers keep an idle connection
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
  state_->listener = std::thread([&server] { server.listen_after_bind(); });
  server.wait_until_ready();
}

HttpServer::~HttpServer() {
  state_->server.stop();
  state_->listener.join();
}

}  // namespace pd::server
