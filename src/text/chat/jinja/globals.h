#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "text/chat/jinja/value.h"

namespace pd::jinja {

// What a template passed to raise_exception.
class Raised : public Error {
 public:
  using Error::Error;
};

// The global functions of one rendering, and the owner of the namespaces that they make.
class Globals {
 public:
  explicit Globals(Budget& budget);
  Globals(const Globals&) = delete;
  Globals& operator=(const Globals&) = delete;

  const NamedValues& functions() const { return functions_; }

 private:
  Value keep(std::shared_ptr<Object> object);

  std::vector<std::shared_ptr<Object>> objects_;
  NamedValues functions_;
};

}  // namespace pd::jinja
