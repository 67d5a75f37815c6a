#pragma once

#include <cstddef>
#include <span>

namespace pd {

// Reading a mapped page that its file no longer has raises SIGBUS, which would end the process.
// While a guard lives, such a read turns its whole mapping into zeros and carries on.
//
// The signal's handler is in place only while some guard lives, and passes every other SIGBUS on to
// the handler that it found.
class FaultGuard {
 public:
  explicit FaultGuard(std::span<std::byte> mapping);  // read-only, and must outlive this
  ~FaultGuard();
  FaultGuard(const FaultGuard&) = delete;
  FaultGuard& operator=(const FaultGuard&) = delete;

  bool tripped() const;  // Any thread may ask.

  struct Slot;

 private:
  Slot* slot_;
};

}  // namespace pd
