#include "server/connection.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstring>

#include "base/error.h"

namespace pd::server {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kReceiveBytes = 64 << 10;
// Once the server stops: how long a client may take nothing, and how long it has in all.
constexpr auto kLastSilence = 1s;
constexpr auto kLastWrites = 3s;

bool would_wait() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

int milliseconds_until(Clock::time_point deadline) {
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
  return static_cast<int>(std::clamp<std::int64_t>(left.count(), 0, INT_MAX));
}

Descriptor::Descriptor(int fd) : fd_(fd) {
  if (fd < 0) return;
  ::fcntl(fd, F_SETFD, FD_CLOEXEC);
  ::fcntl(fd, F_SETFL, O_NONBLOCK);
}

Descriptor::~Descriptor() {
  if (fd_ >= 0) ::close(fd_);
}

Bell::Bell() {
  std::array<int, 2> ends = {};
  if (::pipe(ends.data()) != 0) {
    fail("cannot make a pipe: {}; raise `ulimit -n`", std::strerror(errno));
  }
  out_ = Descriptor(ends[0]);
  in_ = Descriptor(ends[1]);
}

// It fails only if the pipe is full, and then it is ringing already.
void Bell::ring() const { [[maybe_unused]] const ssize_t written = ::write(in_.fd(), "!", 1); }

void Bell::clear() const {
  std::array<char, 256> rings;
  while (::read(out_.fd(), rings.data(), rings.size()) == rings.size()) continue;
}

Connection::Connection(Descriptor socket, const HttpTimeouts& timeouts, const Bell& stop)
    : socket_(std::move(socket)), timeouts_(timeouts), stop_(stop) {
  const int on = 1;
  ::setsockopt(socket_.fd(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

// Closing with input unread resets the connection, and the client may lose what we last wrote.
Connection::~Connection() {
  std::array<char, kReceiveBytes> ignored;
  ::recv(socket(), ignored.data(), ignored.size(), 0);
}

bool Connection::receive() {
  std::array<char, kReceiveBytes> piece;
  const ssize_t size = ::recv(socket(), piece.data(), piece.size(), 0);
  if (size <= 0) return size < 0 && would_wait();
  buffer_.erase(0, std::exchange(taken_, 0)).append(piece.data(), size);
  return true;
}

void Connection::skip(std::size_t count) {
  taken_ += count;
  if (taken_ < buffer_.size()) return;
  std::string().swap(buffer_);  // an idle connection holds no memory
  taken_ = 0;
}

void Connection::hang_up(std::string_view last_words) const {
  if (!last_words.empty()) ::send(socket(), last_words.data(), last_words.size(), 0);
  ::shutdown(socket(), SHUT_WR);
}

void Connection::begin_request() {
  reading_ = Reading::kOpen;
  lag_ = {};
}

ssize_t Connection::read(char* out, std::size_t size) {
  while (reading_ == Reading::kOpen && unread().empty()) {
    if (!receive()) return -1;
    const auto earned = std::chrono::microseconds(unread().size() * 1'000'000 / kLeastBodyRate);
    lag_ -= std::min<Clock::duration>(lag_, earned);
    if (unread().empty()) await_input();
  }
  if (reading_ != Reading::kOpen) return -1;
  size = unread().copy(out, size);
  skip(size);
  return static_cast<ssize_t>(size);
}

// Only time spent here counts against the client, since a handler may be late to read.
void Connection::await_input() {
  const Clock::time_point since = Clock::now() - lag_;
  behind_since_ = since;
  const Wake wake = wait(POLLIN, since + timeouts_.request);
  lag_ = Clock::now() - since;
  const bool given_up = behind_since_.exchange(kNotWaiting) == kGivenUp;
  if (given_up || wake == Wake::kTimeout) reading_ = Reading::kTooSlow;
  if (wake == Wake::kStop) reading_ = Reading::kStopped;
}

bool Connection::give_up_if_behind(Clock::duration lag) {
  Clock::time_point since = behind_since_;
  if (since == kGivenUp || since > Clock::now() - lag) return false;
  if (!behind_since_.compare_exchange_strong(since, kGivenUp)) return false;
  ::shutdown(socket(), SHUT_RD);
  return true;
}

ssize_t Connection::write(std::string_view bytes) {
  for (const Clock::time_point began = Clock::now();;) {
    const ssize_t sent = ::send(socket(), bytes.data(), bytes.size(), 0);
    if (sent >= 0 || !would_wait()) return sent;
    if (!stopped_) {
      const Wake wake = wait(POLLOUT, began + timeouts_.write);
      if (wake == Wake::kTimeout) return -1;
      if (wake == Wake::kStop) stopped_ = Clock::now();
      continue;
    }
    if (Clock::now() > std::min(std::max(began, *stopped_) + kLastSilence, *stopped_ + kLastWrites))
      return -1;
    // poll() reports room only when there is much of it, which a slow reader takes long to make.
    pollfd room = {socket(), POLLOUT};
    ::poll(&room, 1, 20);
  }
}

Connection::Wake Connection::wait(short event, Clock::time_point deadline) const {
  std::array<pollfd, 2> watched = {pollfd{stop_.fd(), POLLIN}, pollfd{socket(), event}};
  while (Clock::now() < deadline) {
    if (::poll(watched.data(), watched.size(), milliseconds_until(deadline)) > 0) {
      return watched[0].revents != 0 ? Wake::kStop : Wake::kReady;
    }
  }
  return Wake::kTimeout;
}

}  // namespace pd::server
