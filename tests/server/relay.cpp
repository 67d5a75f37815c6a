#include "server/relay.h"

#include <arpa/inet.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <string>
#include <utility>

#include "base/error.h"
#include "server/client.h"

namespace pd::test {

Relay::Relay(int target) : target_(target), listener_(::socket(AF_INET, SOCK_STREAM, 0)) {
  sockaddr_in address = {};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  socklen_t size = sizeof address;
  auto* any = reinterpret_cast<sockaddr*>(&address);
  if (::bind(listener_, any, size) != 0 || ::listen(listener_, 64) != 0 ||
      ::getsockname(listener_, any, &size) != 0) {
    fail("the relay cannot listen");
  }
  port_ = ntohs(address.sin_port);
  acceptor_ = std::async(std::launch::async, [this] {
    std::vector<std::future<void>> open;
    for (pollfd waiting = {listener_, POLLIN}; !stopping_;) {
      if (::poll(&waiting, 1, 10) <= 0) continue;
      ++connections_;
      open.push_back(
          std::async(std::launch::async, [this, client = ::accept(listener_, nullptr, nullptr)] {
            pass_on(client);
            ::close(client);
          }));
    }
  });
}

Relay::~Relay() {
  stopping_ = true;
  acceptor_.wait();
  ::close(listener_);
}

void Relay::plan(Fault fault) {
  const std::lock_guard lock(mutex_);
  planned_ = fault;
}

void Relay::pass_on(int client) {
  const Connection server(target_);
  std::array<pollfd, 2> ends = {pollfd{client, POLLIN}, pollfd{server.socket(), POLLIN}};
  std::array<char, 1 << 16> piece;
  std::string request;
  std::size_t passed = 0;
  std::optional<Fault> fault;
  const auto wants_kv = [&] {
    return request.starts_with("POST /kv/pull") &&
           request.find("\"tokens\":[]") == std::string::npos;
  };
  while (!stopping_) {
    if (::poll(ends.data(), ends.size(), 10) <= 0) continue;
    const bool from_client = ends[0].revents != 0;
    ssize_t size = ::recv(ends[from_client ? 0 : 1].fd, piece.data(), piece.size(), 0);
    if (size <= 0) break;
    if (from_client) {
      request.append(piece.data(), size);
      server.send({piece.data(), piece.data() + size});
      continue;
    }
    if (passed == 0 && wants_kv()) {
      const std::lock_guard lock(mutex_);
      fault = std::exchange(planned_, {});
    }
    const bool due = fault && fault->at >= passed && fault->at < passed + size;
    if (due && fault->kind == Fault::Kind::kFlip) {
      piece[fault->at - passed] ^= 0x10;
    } else if (due) {
      size = static_cast<ssize_t>(fault->at - passed);
    }
    passed += size;
    if (!fault && wants_kv()) response_bytes_ = passed;
    faults_done_ += due;
    ::send(client, piece.data(), size, MSG_NOSIGNAL);
    if (!due || fault->kind == Fault::Kind::kFlip) continue;
    if (fault->kind == Fault::Kind::kStall) {
      ends[1].fd = -1;
      continue;
    }
    const linger at_once = {fault->kind == Fault::Kind::kReset, 0};
    ::setsockopt(client, SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
    break;
  }
}

}  // namespace pd::test
