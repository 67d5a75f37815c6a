#include "text/tokenizer/stop_filter.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/utf8.h"

namespace pd {

// How many bytes of the stop string match once `byte` follows `length` matching ones.
std::size_t StopFilter::Search::next(std::size_t length, char byte) const {
  while (length > 0 && stop[length] != byte) length = border[length];
  return stop[length] == byte ? length + 1 : 0;
}

StopFilter::StopFilter(std::vector<std::string> stops) {
  for (std::string& stop : stops) {
    if (stop.empty()) fail<UsageError>("a stop string is empty; give it some text or leave it out");
    if (valid_utf8_prefix(stop) < stop.size()) {
      fail<UsageError>("a stop string is not valid UTF-8; convert it to UTF-8");
    }
    Search search{.stop = std::move(stop)};
    search.border.resize(search.stop.size());
    for (std::size_t n = 2; n < search.stop.size(); ++n) {
      search.border[n] = search.next(search.border[n - 1], search.stop[n - 1]);
    }
    searches_.push_back(std::move(search));
  }
}

std::string StopFilter::push(std::string_view piece) {
  if (stopped_) return {};
  std::size_t partial = held_.size();
  for (const char byte : piece) {
    held_ += byte;
    std::size_t complete = 0;
    partial = 0;
    for (Search& search : searches_) {
      search.matched = search.next(search.matched, byte);
      partial = std::max(partial, search.matched);
      if (search.matched == search.stop.size()) complete = std::max(complete, search.matched);
    }
    if (complete > 0) {
      stopped_ = true;
      held_.resize(held_.size() - complete);
      return finish();
    }
  }
  std::string safe = held_.substr(0, held_.size() - partial);
  held_.erase(0, safe.size());
  return safe;
}

std::string StopFilter::finish() {
  for (Search& search : searches_) search.matched = 0;
  return std::exchange(held_, {});
}

}  // namespace pd
