#include "backends/coreml/package/program.h"

#include "base/error.h"

namespace pd::coreml {

std::size_t count_of(const Shape& shape) {
  if (shape.size() > kMaxRank) fail("a tensor has {} axes, over {}", shape.size(), kMaxRank);
  std::size_t count = 1;
  for (const int size : shape) {
    if (size < 1 || count * size > kMaxElements) {
      fail("a tensor of shape {} is empty or too large", to_string(shape));
    }
    count *= size;
  }
  return count;
}

std::string to_string(const Shape& shape) {
  std::string text;
  for (const int size : shape) text += fmt::format("{}{}", text.empty() ? "" : ", ", size);
  return "[" + text + "]";
}

}  // namespace pd::coreml
