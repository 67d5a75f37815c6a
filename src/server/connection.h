#pragma once

#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "base/system.h"
#include "server/http.h"

namespace pd::server {

// Owns a file descriptor, and makes it non-blocking.
class Descriptor {
 public:
  explicit Descriptor(int fd = -1);
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  int fd() const { return fd_; }

 private:
  int fd_;
};

// Wakes threads that wait in poll(). Its descriptor is readable from a ring until it is cleared.
class Bell {
 public:
  Bell();  // Throws Error if the process has no descriptors left.

  int fd() const { return out_.fd(); }
  void ring() const;
  void clear() const;

 private:
  Descriptor out_;
  Descriptor in_;
};

// A client's socket, and what has come from it but has not been read. One thread at a time uses it,
// and no wait is endless.
class Connection {
 public:
  // `timeouts` and `stop` must outlive this. Once `stop` rings, a read no longer waits, and writes
  // go on for a moment, if the client takes them.
  Connection(Descriptor socket, const HttpTimeouts& timeouts, const Bell& stop);
  ~Connection();

  int socket() const { return socket_.fd(); }

  // Between requests. None of these waits.
  bool receive();  // Adds to unread(). Returns false if the client has closed.
  std::string_view unread() const { return std::string_view(buffer_).substr(taken_); }
  void skip(std::size_t count);
  void hang_up(std::string_view last_words = {}) const;  // The client may still send.

  // During a request. The first two return how many bytes moved, or -1.
  ssize_t read(char* out, std::size_t size);
  ssize_t write(std::string_view bytes);

  enum class Reading { kOpen, kTooSlow, kStopped, kNotWanted };
  Reading reading() const { return reading_; }
  void begin_request();
  void read_no_more() { reading_ = Reading::kNotWanted; }

  // Ends a read that is waiting, if the client is that far behind the least rate for a body, and
  // returns whether it did. Any thread may call it.
  bool give_up_if_behind(Clock::duration lag);

 private:
  enum class Wake { kReady, kTimeout, kStop };
  Wake wait(short event, Clock::time_point deadline) const;
  void await_input();

  static constexpr Clock::time_point kNotWaiting = Clock::time_point::max();
  static constexpr Clock::time_point kGivenUp = Clock::time_point::min();

  Descriptor socket_;
  const HttpTimeouts& timeouts_;
  const Bell& stop_;
  std::string buffer_;
  std::size_t taken_ = 0;
  Reading reading_ = Reading::kOpen;
  Clock::duration lag_{};  // grows while a read waits, and shrinks with each byte
  std::atomic<Clock::time_point> behind_since_ = kNotWaiting;
  std::optional<Clock::time_point> stopped_;  // when a write first heard `stop_`
};

// For poll(): rounded up, and 0 if it has passed.
int milliseconds_until(Clock::time_point deadline);

}  // namespace pd::server
