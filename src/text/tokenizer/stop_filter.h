#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace pd {

// Ends a stream of text just before the first stop string to be completed (the longest, if several
// end at once), and holds back whatever might be the start of one. How the text is cut into pieces
// does not change the result, and valid UTF-8 pieces give valid UTF-8 pieces. Copies share their
// tables.
class StopFilter {
 public:
  static constexpr std::size_t kMaxStops = 256;
  static constexpr std::size_t kMaxStopBytes = 4096;

  // Throws UsageError if a stop string is empty or is not valid UTF-8, or for a limit.
  explicit StopFilter(std::vector<std::string> stops);

  // The text that is now safe to show. Once stopped, always "". A `hidden` piece, such as a special
  // token's text, can be part of a stop string but is never shown.
  std::string push(std::string_view piece, bool hidden = false);

  bool stopped() const { return !stop_.empty(); }
  const std::string& stop() const { return stop_; }  // that it stopped at

  // The text held back for a stop string that never came.
  std::string finish();

 private:
  // A Knuth-Morris-Pratt search for one string.
  struct Search {
    std::string stop;
    std::vector<std::size_t> border;  // [n]: the longest proper prefix of n bytes that ends them

    std::size_t next(std::size_t length, char byte) const;
  };

  std::string release(std::size_t count);

  std::shared_ptr<const std::vector<Search>> searches_;
  std::vector<std::size_t> matched_;  // bytes of each stop string
  std::string held_;
  std::vector<bool> hidden_;  // for each held byte
  std::string stop_;
};

}  // namespace pd
