#include "text/reply/syntax.h"

#include <algorithm>

#include "text/reply/pattern.h"

namespace pd {

bool ReplySyntax::interrupts(std::string_view opening) const {
  return !has_channels && opening.find_first_of("<>[]") == 0 && lead_of(opening).size() > 1;
}

bool ReplySyntax::mentions(std::string_view marker) const {
  std::vector<std::string_view> all = {think_open, think_close, answer_close};
  all.insert(all.end(), answer_opens.begin(), answer_opens.end());
  if (calls) {
    all.insert(all.end(), calls->openings.begin(), calls->openings.end());
    all.insert(all.end(), {calls->close, calls->end, calls->quote, calls->text_key, calls->any_key,
                           calls->value_close});
    if (calls->next) all.emplace_back(*calls->next);
  }
  return std::ranges::any_of(
      all, [&](std::string_view pattern) { return pattern.find(marker) != pattern.npos; });
}

}  // namespace pd
