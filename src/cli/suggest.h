#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace pd::cli {

// "did you mean X?", if one of `known` is a slip or two away from `word`, or starts with it.
std::optional<std::string> did_you_mean(std::string_view word, std::span<const std::string> known);

}  // namespace pd::cli
