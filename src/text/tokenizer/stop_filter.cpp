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

StopFilter::StopFilter(std::vector<std::string> stops) : matched_(stops.size()) {
  if (stops.size() > kMaxStops) fail<UsageError>("give {} stop strings at most", kMaxStops);
  std::vector<Search> searches;
  for (std::string& stop : stops) {
    if (stop.size() > kMaxStopBytes) {
      fail<UsageError>("a stop string is over the limit of {} bytes; shorten it", kMaxStopBytes);
    }
    if (stop.empty()) fail<UsageError>("a stop string is empty; give it some text or leave it out");
    if (valid_utf8_prefix(stop) < stop.size()) {
      fail<UsageError>("a stop string is not valid UTF-8; convert it to UTF-8");
    }
    Search search{.stop = std::move(stop)};
    search.border.resize(search.stop.size());
    for (std::size_t n = 2; n < search.stop.size(); ++n) {
      search.border[n] = search.next(search.border[n - 1], search.stop[n - 1]);
    }
    searches.push_back(std::move(search));
  }
  searches_ = std::make_shared<const std::vector<Search>>(std::move(searches));
}

std::string StopFilter::push(std::string_view piece, bool hidden) {
  if (stopped()) return {};
  std::size_t partial = held_.size();
  for (const char byte : piece) {
    held_ += byte;
    hidden_.push_back(hidden);
    std::size_t complete = 0;
    partial = 0;
    for (std::size_t i = 0; i < matched_.size(); ++i) {
      const Search& search = (*searches_)[i];
      matched_[i] = search.next(matched_[i], byte);
      partial = std::max(partial, matched_[i]);
      if (matched_[i] == search.stop.size()) complete = std::max(complete, matched_[i]);
    }
    if (complete > 0) {
      stop_ = held_.substr(held_.size() - complete);
      held_.resize(held_.size() - complete);
      return finish();
    }
  }
  return release(held_.size() - partial);
}

std::string StopFilter::finish() {
  std::ranges::fill(matched_, 0);
  return release(held_.size());
}

std::string StopFilter::release(std::size_t count) {
  std::string shown;
  for (std::size_t at = 0; at < count; ++at) {
    if (!hidden_[at]) shown += held_[at];
  }
  held_.erase(0, count);
  hidden_.erase(hidden_.begin(), hidden_.begin() + static_cast<std::ptrdiff_t>(count));
  return shown;
}

}  // namespace pd
