#pragma once

#include <fmt/format.h>

#include <utility>

#include "pd/error.h"

namespace pd {

template <class E = Error, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw E(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace pd
