#pragma once

#include <cstddef>
#include <cstdlib>
#include <memory>

namespace pd {

// Uninitialised bytes on a cache-line boundary.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(std::size_t bytes);  // Throws Error if the system refuses.

  std::byte* data() const { return data_.get(); }
  std::size_t size() const { return data_ ? size_ : 0; }

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data_.get());
  }

  // Makes room for `count` values. The contents are lost if the buffer has to grow.
  template <class T>
  T* fit(std::size_t count) {
    if (count * sizeof(T) > size()) *this = Buffer(count * sizeof(T));
    return as<T>();
  }

 private:
  struct Free {
    void operator()(std::byte* data) const { std::free(data); }
  };
  std::unique_ptr<std::byte, Free> data_;
  std::size_t size_ = 0;
};

}  // namespace pd
