#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace pd::test {

// A TCP connection to a port of 127.0.0.1. Failures, and a minute of silence, throw Error.
class Connection {
 public:
  explicit Connection(int port);
  ~Connection();
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  int socket() const { return socket_; }
  void send(std::string_view bytes) const;
  // All that has been received, once it holds `wanted` or, without that, once the server closes.
  const std::string& receive(std::string_view wanted = {});

 private:
  int socket_;
  std::string received_;
};

struct Reply {
  explicit Reply(std::string_view bytes);

  int status = 0;
  std::string head;
  std::string body;

  Json json() const;
  std::string error() const;         // the message; throws unless the body has OpenAI's error shape
  std::vector<Json> events() const;  // of a stream; [DONE] is a string
};

// `headers` are whole lines. It asks the server to close the connection afterwards.
std::string http_request(std::string_view method, std::string_view path, std::string_view body = {},
                         std::string_view headers = {});

Reply exchange(int port, std::string_view request);

}  // namespace pd::test
