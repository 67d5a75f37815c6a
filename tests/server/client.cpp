#include "server/client.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace pd::test {

Connection::Connection(int port) : socket_(::socket(AF_INET, SOCK_STREAM, 0)) {
  sockaddr_in address = {};
  address.sin_family = AF_INET;
  address.sin_port = htons(port);
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  const timeval minute = {.tv_sec = 60};
  ::setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &minute, sizeof minute);
  if (::connect(socket_, reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) {
    ::close(socket_);
    fail("cannot connect to port {}", port);
  }
}

Connection::~Connection() { ::close(socket_); }

// A server may answer and close before it has read everything.
void Connection::send(std::string_view bytes) const {
  for (ssize_t sent = 0; !bytes.empty(); bytes.remove_prefix(sent)) {
    sent = ::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent < 0) return;
  }
}

const std::string& Connection::receive(std::string_view wanted) {
  std::array<char, 1 << 16> piece;
  while (wanted.empty() || received_.find(wanted) == std::string::npos) {
    const ssize_t size = ::recv(socket_, piece.data(), piece.size(), 0);
    if (size <= 0 && wanted.empty() && (size == 0 || errno == ECONNRESET)) break;
    if (size <= 0) fail("the server went quiet after {:?}", received_.substr(0, 500));
    received_.append(piece.data(), size);
  }
  return received_;
}

Reply::Reply(std::string_view bytes)
    : status(std::stoi(std::string(bytes.substr(9, 3)))),
      head(bytes.substr(0, bytes.find("\r\n\r\n") + 4)) {
  bytes.remove_prefix(head.size());
  if (head.find("Transfer-Encoding: chunked") == std::string::npos) {
    body = bytes;
    return;
  }
  while (!bytes.empty()) {
    const std::size_t line = bytes.find("\r\n");
    const std::size_t size = std::stoul(std::string(bytes.substr(0, line)), nullptr, 16);
    body += bytes.substr(line + 2, size);
    bytes.remove_prefix(std::min(bytes.size(), line + size + 4));
  }
}

Json Reply::json() const { return parse_json(body, "the reply"); }

std::string Reply::error() const {
  const Json error = json().at("error");
  if (!error.contains("type") || !error.contains("param") || !error.contains("code")) {
    fail("{} is not an error of OpenAI's shape", body);
  }
  return error.at("message");
}

std::vector<Json> Reply::events() const {
  std::vector<Json> all;
  for (std::size_t at = 0, end = 0; (end = body.find("\n\n", at)) != std::string::npos;
       at = end + 2) {
    if (body[at] == ':') continue;
    const std::size_t start = body.find("data: ", at) + 6;
    const std::string data = body.substr(start, end - start);
    all.push_back(data == "[DONE]" ? Json(data) : parse_json(data, "an event"));
    if (body[at] == 'e' &&
        body.substr(at, start - at) != "event: " + all.back().value("type", "") + "\ndata: ")
      fail("an event is not named after its type");
  }
  return all;
}

std::string http_request(std::string_view method, std::string_view path, std::string_view body,
                         std::string_view headers) {
  return fmt::format("{} {} HTTP/1.1\r\n{}{}Connection: close\r\nContent-Length: {}\r\n\r\n{}",
                     method, path, headers.starts_with("Host") ? "" : "Host: localhost\r\n",
                     headers, body.size(), body);
}

Reply exchange(int port, std::string_view request) {
  Connection connection(port);
  connection.send(request);
  return Reply(connection.receive());
}

}  // namespace pd::test
