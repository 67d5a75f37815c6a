#include "text/tokenizer/tokenizer.h"

#include <fmt/format.h>

#include <algorithm>
#include <future>

#include "styles.h"
#include "support/support.h"
#include "text/tokenizer/description.h"

namespace pd::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Ids = std::vector<Token>;

constexpr Token kBos = 1;

std::vector<std::string> pieces(const Tokenizer& tokenizer, std::string_view text) {
  std::vector<std::string> result;
  for (const Token id : tokenizer.encode(text, false)) result.push_back(tokenizer.token_bytes(id));
  return result;
}

std::string repeat(std::string_view unit, std::size_t bytes) {
  std::string text;
  while (text.size() < bytes) text += unit;
  return text;
}

Tokenizer split_by(const std::string& pattern) {
  TokenizerDescription description{.vocabulary = {"a", "b", "c"}};
  description.pre_tokenizers.emplace_back(TokenizerDescription::Split{pattern});
  return Tokenizer(std::move(description));
}

TEST(Tokenizer, EveryStyleEncodesAndDecodesAsTheReferenceDoes) {
  ASSERT_GT(style_names().size(), 10);
  for (const std::string& style : style_names()) {
    const Tokenizer tokenizer = load_style(style);
    for (const auto& [text, ids, decoded] : style_answers(style)) {
      EXPECT_EQ(tokenizer.encode(text, true), ids) << style << ": " << text;
      EXPECT_EQ(decode(tokenizer, ids), decoded) << style << ": " << text;
    }
  }
}

TEST(Tokenizer, EachFileSplitsDigitsByItsOwnRule) {
  EXPECT_THAT(pieces(load_style("llama3"), "48213"), ElementsAre("482", "13"));
  EXPECT_THAT(pieces(load_style("qwen"), "48213"), ElementsAre("4", "8", "2", "1", "3"));
}

TEST(Tokenizer, NewlineRunsStayTogether) {
  EXPECT_THAT(pieces(load_style("llama3"), "north\n\nsouth"), testing::Contains("\n\n"));
}

TEST(Tokenizer, ASplitJoinsWhatItsBehaviorSays) {
  const auto words = [](const char* behavior, bool invert) {
    constexpr std::string_view kModel = R"({"merges": [], "ignore_merges": true,
        "vocab": {"a": 0, ".": 1, "a.": 2, ".a": 3, "..": 4}})";
    return load_document(fmt::format(R"({{"model": {}, "pre_tokenizer": {{"type": "Split",
        "pattern": {{"String": "."}}, "behavior": "{}", "invert": {}}}}})",
                                     kModel, behavior, invert))
        .encode("a..a", false);
  };
  EXPECT_THAT(words("Isolated", false), ElementsAre(0, 1, 1, 0));
  EXPECT_THAT(words("MergedWithPrevious", false), ElementsAre(2, 1, 0));
  EXPECT_THAT(words("MergedWithPrevious", true), ElementsAre(0, 1, 3));
  EXPECT_THAT(words("MergedWithNext", false), ElementsAre(0, 1, 3));
  EXPECT_THAT(words("MergedWithNext", true), ElementsAre(2, 1, 0));
  EXPECT_THAT(words("Contiguous", false), ElementsAre(0, 4, 0));
}

TEST(Tokenizer, IgnoreMergesLooksUpWholeWords) {
  EXPECT_THAT(pieces(load_style("llama3"), "zork"), ElementsAre("zork"));
  EXPECT_GT(pieces(load_style("qwen"), "zork").size(), 1);
}

TEST(Tokenizer, TheSpaceAfterASpecialTokenFollowsTheFile) {
  const auto joined = [](const std::string& style, std::string_view text) {
    const Tokenizer tokenizer = load_style(style);
    return decode(tokenizer, tokenizer.encode(text, false));
  };
  EXPECT_EQ(joined("llama2", "yes</s> maybe"), "yes  maybe");
  EXPECT_EQ(joined("llama2", "yes</s>maybe"), "yes maybe");
  EXPECT_EQ(joined("metaspace_first", "yes</s> maybe"), "yes maybe");
  EXPECT_EQ(joined("metaspace_first", "yes</s>maybe"), "yesmaybe");
}

TEST(Tokenizer, ATemplatesOwnBosIsNotDoubled) {
  const Tokenizer tokenizer = load_style("llama3");
  const Ids ids = tokenizer.encode("<s>Morning", false);
  EXPECT_EQ(std::ranges::count(ids, kBos), 1);
  EXPECT_EQ(ids, tokenizer.encode("Morning", true));
}

TEST(Tokenizer, MergesGoByRankAndThenFromTheLeft) {
  const Tokenizer tokenizer(
      {.vocabulary = {"a", "b", "aa", "ab"}, .merges = {{"a", "b"}, {"a", "a"}}});
  EXPECT_THAT(pieces(tokenizer, "aab"), ElementsAre("a", "ab"));
  EXPECT_THAT(pieces(tokenizer, "aaa"), ElementsAre("aa", "a"));
}

TEST(Tokenizer, BytesAreTheirOwnIds) {
  const Tokenizer tokenizer = Tokenizer::bytes();
  EXPECT_EQ(tokenizer.size(), 256);
  EXPECT_EQ(tokenizer.eos(), std::nullopt);
  EXPECT_EQ(tokenizer.encode(std::string_view("A \0é", 5), true), (Ids{65, 32, 0, 0xC3, 0xA9}));
  for (Token id = 0; id < 256; ++id) {
    EXPECT_EQ(tokenizer.token_bytes(id), std::string(1, static_cast<char>(id)));
  }
}

TEST(Tokenizer, RefusesInvalidOrEnormousText) {
  const Tokenizer tokenizer = Tokenizer::bytes();
  for (const char* text : {"ab\xFF", "ab\xE2\x82", "ab\xED\xA0\x80", "ab\xC0\x80"}) {
    EXPECT_THAT(error_of([&] { tokenizer.encode(text, false); }), HasSubstr("UTF-8 at byte 2"));
  }
  EXPECT_THAT(error_of([&] { tokenizer.encode(std::string(33 << 20, 'a'), false); }),
              HasSubstr("32 MiB"));
}

// In quadratic time, this would not end.
TEST(Tokenizer, AMegabyteRunComesBackWhole) {
  for (const char* style : {"smollm2", "nemo", "llama2"}) {
    const Tokenizer tokenizer = load_style(style);
    for (const char* unit : {"T", " ", "\n", "the"}) {
      const std::string text = repeat(unit, 1 << 20);
      EXPECT_TRUE(decode(tokenizer, tokenizer.encode(text, true)) == text) << style << unit;
    }
  }
}

TEST(Tokenizer, AMegabyteOfCombiningMarksIsPutInOrder) {
  const Tokenizer tokenizer = load_style("qwen");
  const Ids ids = tokenizer.encode(repeat("\u0301\u0323", 1 << 20), false);
  EXPECT_TRUE(decode(tokenizer, ids) == repeat("\u0323", 1 << 19) + repeat("\u0301", 1 << 19));
}

TEST(Tokenizer, ARepeatedGroupMayOutgrowTheJitStack) {
  EXPECT_EQ(split_by("(?:a|ab)+").encode(repeat("a", 100'000), false).size(), 100'000);
}

TEST(Tokenizer, EndlessBacktrackingIsAnError) {
  EXPECT_THAT(error_of([] { split_by("(?:a|aa)+b").encode(repeat("a", 80) + "cb", false); }),
              HasSubstr("match limit"));
}

TEST(Tokenizer, RefusesPatternsThatTheEnginesReadDifferently) {
  for (const char* pattern : {"\\h", "\\w", "\\p{Han}", "[a&&b]", "[a[b]]", "a{1,2}+", "(?m:.)"}) {
    EXPECT_THAT(error_of([&] { split_by(pattern); }), HasSubstr("not supported")) << pattern;
  }
  EXPECT_THAT(error_of([] { split_by("(a"); }), HasSubstr("parenthesis"));
}

TEST(Tokenizer, ThreadsShareOne) {
  const Tokenizer tokenizer = load_style("qwen");
  const std::string text = repeat(style_answers("qwen").back().text, 100'000);
  const auto encode = [&] { return tokenizer.encode(text, true); };
  std::vector<std::future<Ids>> results(4);
  for (auto& result : results) result = std::async(std::launch::async, encode);
  for (auto& result : results) EXPECT_TRUE(result.get() == encode());
}

}  // namespace
}  // namespace pd::test
