// Reads a line of JSON at a time, {"schema", "walks", "texts"}, and answers with a line: that many
// random "documents" and whether each "passed" the check afterwards, whether the masks are "exact",
// whether each text is "accepted", and the "microseconds" of each mask.

#include "walk.h"

#include <chrono>
#include <iostream>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace pd {
namespace {

constexpr int kMaxTokens = 2000;

OrderedJson answer(const OrderedJson& request, const Tokenizer& tokenizer,
                   const std::shared_ptr<const TokenIndex>& index) {
  const Token eos = tokenizer.size();
  const Grammar grammar = Grammar::json(request.at("schema"));
  std::vector<double> times;
  const auto mask_of = [&](Matcher& matcher) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::uint32_t> mask = matcher.allowed();
    times.push_back(
        std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
            .count());
    return mask;
  };

  const auto passes = [&](const std::string& text) {
    try {
      grammar.check(text);
      return true;
    } catch (const Error&) {
      return false;
    }
  };

  std::vector<std::string> documents;
  std::vector<bool> passed;
  test::Walker walker(tokenizer, 6);
  for (int walks = request.at("walks"); walks > 0; --walks) {
    Matcher matcher(grammar, index);
    std::string text;
    for (int written = 0; written < kMaxTokens; ++written) {
      const Token token = walker.choose(matcher.allowed(), written);
      matcher.accept(token);
      if (token == eos) {
        documents.push_back(text);
        passed.push_back(passes(text));
        break;
      }
      text += tokenizer.token_bytes(token);
    }
  }

  std::vector<bool> accepted;
  for (const OrderedJson& text : request.at("texts")) {
    std::vector<Token> tokens = tokenizer.encode(text.get<std::string>(), false);
    tokens.push_back(eos);
    Matcher matcher(grammar, index);
    std::size_t at = 0;
    while (at < tokens.size() && test::has(mask_of(matcher), tokens[at])) {
      matcher.accept(tokens[at++]);
    }
    accepted.push_back(at == tokens.size() && passes(text));
  }
  return {{"documents", documents},
          {"passed", passed},
          {"exact", grammar.is_exact()},
          {"accepted", accepted},
          {"microseconds", times}};
}

}  // namespace
}  // namespace pd

int main(int argc, char** argv) {
  if (argc != 2) pd::fail("usage: grammar_walk TOKENIZER_FOLDER");
  const pd::Tokenizer tokenizer = pd::Tokenizer::load(argv[1]);
  const auto index = std::make_shared<const pd::TokenIndex>(tokenizer, tokenizer.size() + 1,
                                                            std::vector{tokenizer.size()});
  for (std::string line; std::getline(std::cin, line);) {
    try {
      std::cout << pd::answer(pd::parse_ordered_json(line, "the request"), tokenizer, index);
    } catch (const pd::UsageError& error) {
      std::cout << pd::OrderedJson{{"error", error.what()}};
    }
    std::cout << '\n' << std::flush;
  }
}
