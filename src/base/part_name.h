#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace pd {

// The name of one file of a split GGUF model, such as "model-00002-of-00003.gguf".
struct PartName {
  std::string stem;  // "model", with any folders before it
  int number = 0;    // from 1 to `count`
  int count = 0;

  static std::optional<PartName> parse(std::string_view name);

  std::string sibling(int other_number) const;
};

}  // namespace pd
