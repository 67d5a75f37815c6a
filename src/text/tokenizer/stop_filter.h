#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace pd {

// Ends a stream of text just before the first stop string to be completed (the longest, if several
// end at once), and holds back whatever might be the start of one. How the text is cut into pieces
// does not change the result, and valid UTF-8 pieces give valid UTF-8 pieces.
class StopFilter {
 public:
  // Throws UsageError if a stop string is empty or is not valid UTF-8.
  explicit StopFilter(std::vector<std::string> stops);

  // The text that is now safe to show. Once stopped, always "".
  std::string push(std::string_view piece);

  bool stopped() const { return stopped_; }

  // The text held back for a stop string that never came.
  std::string finish();

 private:
  // A Knuth-Morris-Pratt search for one string.
  struct Search {
    std::string stop;
    std::vector<std::size_t> border;  // [n]: the longest proper prefix of n bytes that ends them
    std::size_t matched = 0;

    std::size_t next(std::size_t length, char byte) const;
  };

  std::vector<Search> searches_;
  std::string held_;
  bool stopped_ = false;
};

}  // namespace pd
