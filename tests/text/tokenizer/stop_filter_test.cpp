#include "text/tokenizer/stop_filter.h"

#include <algorithm>
#include <random>

#include "base/error.h"
#include "support/support.h"

namespace pd::test {
namespace {

TEST(StopFilter, NoPartOfAStopStringLeaks) {
  StopFilter filter({"HALT!"});
  EXPECT_EQ(filter.push("go "), "go ");
  EXPECT_EQ(filter.push("HA"), "");
  EXPECT_EQ(filter.push("LT"), "");
  EXPECT_FALSE(filter.stopped());
  EXPECT_EQ(filter.push("! now"), "");
  EXPECT_TRUE(filter.stopped());
  EXPECT_EQ(filter.push("more"), "");
  EXPECT_EQ(filter.finish(), "");
}

TEST(StopFilter, AFalseStartIsReleased) {
  StopFilter filter({"HALT!"});
  EXPECT_EQ(filter.push("go "), "go ");
  EXPECT_EQ(filter.push("HA"), "");
  EXPECT_EQ(filter.push("T"), "HAT");
  EXPECT_EQ(filter.push(" HAL"), " ");
  EXPECT_EQ(filter.finish(), "HAL");
  EXPECT_FALSE(filter.stopped());
}

TEST(StopFilter, CharactersThatShareBytesStayWhole) {
  StopFilter filter({"🦉!"});
  EXPECT_EQ(filter.push("🦊"), "🦊");
  EXPECT_EQ(filter.push("a🦉"), "a");
  EXPECT_EQ(filter.push("🦉"), "🦉");
}

TEST(StopFilter, AHiddenPieceMatchesButIsNeverShown) {
  StopFilter filter({"a<s>b"});
  StopFilter copy = filter;
  EXPECT_EQ(filter.push("a"), "");
  EXPECT_EQ(filter.push("<s>", true), "");
  EXPECT_EQ(filter.push("c"), "ac");
  for (const char* piece : {"a", "<s>", "b"}) EXPECT_EQ(copy.push(piece, piece[0] == '<'), "");
  EXPECT_TRUE(copy.stopped());
  EXPECT_FALSE(filter.stopped());
}

TEST(StopFilter, RefusesEmptyOrBrokenStopStrings) {
  EXPECT_THROW(StopFilter({"a", ""}), UsageError);
  EXPECT_THROW(StopFilter({"\x89"}), UsageError);
}

// The text before the first stop string to end, if any does.
std::optional<std::string> before_stop(const std::string& text,
                                       const std::vector<std::string>& stops) {
  for (std::size_t end = 1; end <= text.size(); ++end) {
    for (std::size_t begin = 0; begin < end; ++begin) {
      if (std::ranges::count(stops, text.substr(begin, end - begin)) > 0)
        return text.substr(0, begin);
    }
  }
  return std::nullopt;
}

TEST(StopFilter, AgreesWithAPlainSearchHoweverTheTextIsCut) {
  std::mt19937 random(1);
  const auto word = [&](std::size_t length) {
    std::string text(length, ' ');
    for (char& letter : text) letter = "aab"[random() % 3];
    return text;
  };
  for (int round = 0; round < 3000; ++round) {
    std::vector<std::string> stops(random() % 4);
    for (std::string& stop : stops) stop = word(1 + random() % 7);
    StopFilter filter(stops);
    std::string text;
    std::string shown;
    for (int count = 0; count < 6; ++count) {
      const std::string piece = word(random() % 5);
      text += piece;
      shown += filter.push(piece);
      ASSERT_EQ(filter.stopped(), before_stop(text, stops).has_value());
    }
    ASSERT_EQ(shown + filter.finish(), before_stop(text, stops).value_or(text));
  }
}

}  // namespace
}  // namespace pd::test
