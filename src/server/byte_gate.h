#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>

#include "server/api_error.h"

namespace pd::server {

// Bounds the bytes of large bodies that are in some stage at once. Any thread may call it.
class ByteGate {
 public:
  static constexpr std::size_t kSmall = 64 << 10;  // a body of this size never waits

  explicit ByteGate(std::size_t budget) : free_(budget) {}  // at least kMaxBodyBytes

  // Waits for room, which is held until the result is dropped. Throws ApiError once `abandoned`.
  std::shared_ptr<void> enter(std::size_t bytes, const std::function<bool()>& abandoned) {
    if (bytes <= kSmall) return nullptr;
    std::unique_lock lock(mutex_);
    while (!freed_.wait_for(lock, std::chrono::milliseconds(100), [&] { return bytes <= free_; })) {
      if (abandoned()) throw ApiError(503, "the server stopped before it read the request");
    }
    free_ -= bytes;
    lock.unlock();
    return {nullptr, [this, bytes](void*) { leave(bytes); }};
  }

 private:
  void leave(std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    free_ += bytes;
    freed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable freed_;
  std::size_t free_;
};

}  // namespace pd::server
