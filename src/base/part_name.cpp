#include "base/part_name.h"

#include <fmt/format.h>

#include <charconv>

namespace pd {

std::optional<PartName> PartName::parse(std::string_view name) {
  constexpr std::size_t kEnding = std::string_view("-00002-of-00003.gguf").size();
  if (name.size() < kEnding) return std::nullopt;
  PartName part = {std::string(name.substr(0, name.size() - kEnding))};
  const char* ending = &name[part.stem.size()];
  std::from_chars(ending + 1, ending + 6, part.number);
  std::from_chars(ending + 10, ending + 15, part.count);
  if (part.number < 1 || part.number > part.count || part.sibling(part.number) != name) {
    return std::nullopt;
  }
  return part;
}

std::string PartName::sibling(int other_number) const {
  return fmt::format("{}-{:05}-of-{:05}.gguf", stem, other_number, count);
}

}  // namespace pd
