#pragma once

#include <stdexcept>

namespace pd {

// A failure that the user can act on. Its message is one line: the cause, then the remedy.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// An option or a request that could never be right, whatever the model and the machine.
class UsageError : public Error {
 public:
  using Error::Error;
};

}  // namespace pd
