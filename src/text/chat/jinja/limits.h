#pragma once

#include <cstddef>

#include "base/error.h"

// Templates come with downloaded models, so their stack, time and memory are all bounded.
namespace pd::jinja {

inline constexpr std::size_t kMaxSourceBytes = std::size_t{1} << 20;
inline constexpr int kMaxNesting = 64;      // blocks and brackets inside one another
inline constexpr int kMaxTreeHeight = 256;  // the same, plus chains such as a + b + c
inline constexpr int kMaxCallDepth = 768;   // expressions and blocks under way, across macro calls
inline constexpr int kMaxValueDepth = 160;  // above what a JSON document may have
inline constexpr std::size_t kMaxValueBytes = std::size_t{64} << 20;  // a value, or the output
inline constexpr std::size_t kItemBytes = 32;  // what an item adds to the size of its container
inline constexpr std::size_t kMaxSteps = 20'000'000;
inline constexpr std::size_t kBytesPerStep = 64;
inline constexpr std::size_t kMaxRange = 100'000;  // as in Jinja's sandbox

// Throws Error unless `count` things of `bytes` each fit in one value.
inline void check_size(std::size_t count, std::size_t bytes = 1) {
  if (bytes != 0 && count > kMaxValueBytes / bytes) {
    fail("a value or the output is over the limit of {} MiB", kMaxValueBytes >> 20);
  }
}

// The work left to one rendering. Whatever is allocated is paid for, so it bounds memory too.
class Budget {
 public:
  void spend_steps(std::size_t steps) { spend_bytes(steps * kBytesPerStep); }
  void spend_bytes(std::size_t bytes) {
    if (bytes > bytes_left_) fail("rendering is over the limit of {} steps", kMaxSteps);
    bytes_left_ -= bytes;
  }

 private:
  std::size_t bytes_left_ = kMaxSteps * kBytesPerStep;
};

// Counts one level of recursion for as long as it lives.
class DepthGuard {
 public:
  DepthGuard(int& depth, int limit, const char* what) : depth_(depth) {
    if (depth_ >= limit) fail("{} is over the limit of {} levels", what, limit);
    ++depth_;
  }
  ~DepthGuard() { --depth_; }
  DepthGuard(const DepthGuard&) = delete;
  DepthGuard& operator=(const DepthGuard&) = delete;

 private:
  int& depth_;
};

}  // namespace pd::jinja
