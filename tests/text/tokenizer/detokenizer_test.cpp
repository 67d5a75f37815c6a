#include "text/tokenizer/detokenizer.h"

#include <random>

#include "base/utf8.h"
#include "styles.h"
#include "support/support.h"

namespace pd::test {
namespace {

using testing::ElementsAre;

// What each push returns, and then what finish does.
std::vector<std::string> stream(const Tokenizer& tokenizer, const std::vector<Token>& ids) {
  Detokenizer detokenizer(tokenizer, true);
  std::vector<std::string> pieces;
  pieces.reserve(ids.size() + 1);
  for (const Token id : ids) pieces.push_back(detokenizer.push(id));
  pieces.push_back(detokenizer.finish());
  return pieces;
}

TEST(Detokenizer, ACharacterWaitsForItsLastByte) {
  for (const Tokenizer& tokenizer : {Tokenizer::bytes(), load_style("metaspace_never")}) {
    EXPECT_THAT(stream(tokenizer, tokenizer.encode("🦉 鬱", false)),
                ElementsAre("", "", "", "🦉", " ", "", "", "鬱", ""));
  }
}

TEST(Detokenizer, ACutCharacterIsReplacedAtTheEnd) {
  const auto cut = [](const Tokenizer& tokenizer) {
    std::vector<Token> ids = tokenizer.encode("\n🦉", false);
    ids.pop_back();
    return stream(tokenizer, ids);
  };
  EXPECT_THAT(cut(Tokenizer::bytes()), ElementsAre("\n", "", "", "", "\uFFFD"));
  EXPECT_THAT(cut(load_style("metaspace_never")),
              ElementsAre("\n", "", "", "", "\uFFFD\uFFFD\uFFFD"));
}

TEST(Detokenizer, BytesThatCanFormNoCharacterAreReplacedAtOnce) {
  const Tokenizer bytes = Tokenizer::bytes();
  EXPECT_THAT(stream(bytes, {0x80, 0xC0, 0xF5}), ElementsAre("\uFFFD", "\uFFFD", "\uFFFD", ""));
  EXPECT_THAT(stream(bytes, {0xE2, 0x82, 'x'}), ElementsAre("", "", "\uFFFDx", ""));
  for (const auto& ids :
       std::vector<std::vector<Token>>{{0xE0, 0x9F}, {0xED, 0xA0}, {0xF0, 0x8F}, {0xF4, 0x90}}) {
    EXPECT_THAT(stream(bytes, ids), ElementsAre("", "\uFFFD\uFFFD", ""));
  }
}

TEST(Detokenizer, SpecialTokensAndUnusedIdsPrintNothing) {
  const Tokenizer tokenizer = load_style("qwen");
  EXPECT_THAT(stream(tokenizer, tokenizer.encode("<s><think></s>", false)),
              ElementsAre("", "<think>", "", ""));
  EXPECT_THAT(stream(tokenizer, {tokenizer.size(), -1, 1 << 30}), ElementsAre("", "", "", ""));
}

TEST(Detokenizer, TheLeadingSpaceStaysOnlyInAContinuation) {
  for (const char* style : {"llama2", "unknown"}) {
    const Tokenizer tokenizer = load_style(style);
    std::vector<Token> ids = tokenizer.encode("Paris is", true);
    ids.insert(ids.begin(), tokenizer.size());
    EXPECT_EQ(decode(tokenizer, ids, false), "Paris is");
    EXPECT_EQ(decode(tokenizer, ids, true), " Paris is");
  }
}

TEST(Detokenizer, AnyTokensGiveValidPiecesAndLoseNoValidText) {
  std::mt19937 random(1);
  for (const char* style : {"gpt2", "llama2"}) {
    const Tokenizer tokenizer = load_style(style);
    for (int round = 0; round < 3000; ++round) {
      std::vector<Token> ids(random() % 12);
      std::string bytes;
      for (Token& id : ids) {
        id = static_cast<Token>(random() % (tokenizer.size() + 5));
        if (!tokenizer.is_special(id)) bytes += tokenizer.token_bytes(id);
      }
      std::string text;
      for (const std::string& piece : stream(tokenizer, ids)) {
        ASSERT_EQ(valid_utf8_prefix(piece), piece.size());
        text += piece;
      }
      for (auto at = text.find("\uFFFD"); at != text.npos; at = text.find("\uFFFD"))
        text.erase(at, 3);

      std::string expected;
      for (std::string_view rest = bytes; !rest.empty();) {
        const std::size_t valid = valid_utf8_prefix(rest);
        expected += rest.substr(0, valid);
        rest.remove_prefix(std::min(valid + 1, rest.size()));
      }
      ASSERT_EQ(text, expected);
    }
  }
}

}  // namespace
}  // namespace pd::test
