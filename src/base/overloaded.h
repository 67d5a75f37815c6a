#pragma once

namespace pd {

// For std::visit: one function for each alternative, so that a new one fails to compile.
template <class... Functions>
struct Overloaded : Functions... {
  using Functions::operator()...;
};
template <class... Functions>
Overloaded(Functions...) -> Overloaded<Functions...>;

}  // namespace pd
