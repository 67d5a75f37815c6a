#include "text/grammar/grammar.h"

#include <nlohmann/json.hpp>
#include <sstream>

#include "base/error.h"
#include "support/support.h"
#include "text/reply/syntaxes.h"
#include "text/tokenizer/byte_alphabet.h"
#include "text/tokenizer/description.h"
#include "walk.h"

namespace pd {
namespace {

using test::has, test::kGemma4, test::kHarmony, test::kLlama3, test::kMistral, test::kNoCalls,
    test::kQwen, test::kQwen35;
using testing::HasSubstr;
using Texts = std::vector<std::string>;

constexpr Token kEos = 256, kCallsToken = 257, kOtherSpecial = 258;

constexpr std::string_view kTools = R"([
  {"type": "function", "function": {"name": "f", "parameters": {"$ref": "#/$defs/A", "$defs": {"A":
    {"properties": {"n": {"type": "integer"}, "s": {"type": "string", "maxLength": 20}}, "required": ["n"]}}}}},
  {"type": "function", "function": {"name": "go"}}])";

OrderedJson parsed(std::string_view text) { return parse_ordered_json(text, "the test"); }
Grammar json(std::string_view schema) { return Grammar::json(parsed(schema)); }

// Each byte is the token of that id; then come three special tokens, and some longer ones.
Tokenizer make_tokenizer() {
  TokenizerDescription description = {.decoding = {.byte_level = true}};
  Texts tokens;
  for (int byte = 0; byte < 256; ++byte) tokens.emplace_back(1, static_cast<char>(byte));
  tokens.resize(kOtherSpecial + 1);
  std::istringstream longer(
      "ab|abc|abcd|é|éa\xC3|\xA9z|🦉|\":|\",|{\"|\"}|a\"]|\": \"|\n  |  |12|0.|\\n|\\u00|true|</|"
      "think>|</think>|<tool_call>|}}|" +
      std::string(40, 'a'));
  for (std::string token; std::getline(longer, token, '|');) tokens.push_back(token);
  for (const std::string& token : tokens) {
    description.vocabulary.push_back(bpe::to_byte_alphabet(token));
  }
  description.added_tokens = {
      {kEos, "</s>", true}, {kCallsToken, "[TOOL_CALLS]", true}, {kOtherSpecial, "<s>", true}};
  return Tokenizer(std::move(description));
}

class GrammarTest : public testing::Test {
 protected:
  // Null if the grammar stops the text.
  std::optional<Matcher> after(const Grammar& grammar, std::string_view text) const {
    Matcher matcher(grammar, index);
    try {
      for (const unsigned char byte : text) matcher.accept(byte);
    } catch (const Error&) {
      return std::nullopt;
    }
    return matcher;
  }

  bool takes(const Grammar& grammar, std::string_view text) const {
    std::optional<Matcher> matcher = after(grammar, text);
    return matcher && has(matcher->allowed(), kEos);
  }

  void check(const Grammar& grammar, const Texts& good, const Texts& bad) const {
    for (const std::string& text : good) EXPECT_TRUE(takes(grammar, text)) << text;
    for (const std::string& text : bad) EXPECT_FALSE(takes(grammar, text)) << text;
  }

  static std::string refusal(std::string_view schema) {
    EXPECT_THROW(json(schema), UsageError);
    return test::error_of([&] { json(schema); });
  }

  Tokenizer tokenizer = make_tokenizer();
  std::shared_ptr<const TokenIndex> index = std::make_shared<const TokenIndex>(
      tokenizer, 330, std::vector{kEos, 999}, std::array{kCallsToken});
};

TEST_F(GrammarTest, TakesOnlyValidJsonInValidUtf8) {
  check(json("{}"),
        {R"({"a": [1, -0.5e+3, true, null, {}], "": "é🦉\n\u00e9\ud83e\udd89"})", "[ ]", "0"},
        {"", "01", "1.", "-", "[1,]", R"({"a"})", "\"\n\"", R"("\x")", R"("\ud83e")", R"("\udd89")",
         "\"\xC3\"", "\"\xC0\x80\"", "\"\xED\xA0\x80\"", "\"\xF4\x90\x80\x80\"", "1e999"});
}

TEST_F(GrammarTest, SpellsWhatIsForcedInTheLongestTokens) {
  const auto forced = [&](const Grammar& grammar, std::string_view text) {
    Texts spelt;
    for (const Token token : after(grammar, text)->forced())
      spelt.push_back(tokenizer.token_bytes(token));
    return spelt;
  };
  const Grammar object = json(R"({"properties": {"abcdabé": {"type": "boolean"}},
    "required": ["abcdabé"], "additionalProperties": false, "type": "object"})");
  EXPECT_EQ(forced(object, "{\""), (Texts{"abcd", "ab", "é", "\":"}));
  EXPECT_EQ(forced(object, "{\"abcdabé\": "), Texts());
  EXPECT_EQ(forced(object, "{\"abcdabé\": f"), (Texts{"a", "l", "s", "e"}));
  EXPECT_EQ(forced(Grammar::one_of(Texts{"xab", "xabcd"}), ""), (Texts{"x", "ab"}));
}

TEST_F(GrammarTest, BoundsWhitespace) {
  check(json(R"({"type": "array"})"), {"\n\n[\n" + std::string(40, ' ') + "1,\n\t2\n]"},
        {"[\n" + std::string(41, ' ') + "]", "[\n\n\n]", "[  ]", "[] "});
}

TEST_F(GrammarTest, KeepsPropertiesInOrder) {
  check(json(R"({"properties": {"a": {}, "b": {}, "c": {}, "d": false}, "required": ["b"]})"),
        {R"({"b":1})", R"({"a":1,"b":1,"c":1})"},
        {"{}", "1", R"({"a":1})", R"({"b":1,"a":1})", R"({"b":1,"b":1})", R"({"b":1,"e":1})"});
  check(
      json(
          R"({"properties": {"ab": {"type": "null"}, "é": {"type": "null"}}, "additionalProperties": {"type": "integer"}})"),
      {R"({"ab":null,"a":1,"abc":2,"":3,"aé":4})"},
      {R"({"ab":1})", R"({"\u0061b":1})", R"({"é":1})", R"({"x":null})"});
}

TEST_F(GrammarTest, CountsItemsAndCharacters) {
  for (int least = 0; least < 5; ++least) {
    for (int most = least; most < 5; ++most) {
      const Grammar grammar = json(fmt::format(
          R"({{"type": ["array", "string"], "prefixItems": [{{}}, {{}}], "minItems": {0}, "maxItems": {1}, "minLength": {0}, "maxLength": {1}}})",
          least, most));
      std::string items, characters;
      for (int count = 0; count < 7; ++count) {
        EXPECT_EQ(takes(grammar, "[" + items + "]"), count >= least && count <= most);
        EXPECT_EQ(takes(grammar, '"' + characters + '"'), count >= least && count <= most);
        items += count == 0 ? "[1, 2]" : ", 3";
        characters += count % 2 == 0 ? "é" : R"(\ud83e\udd89)";
      }
    }
  }
}

TEST_F(GrammarTest, HoldsNumbersToTheirBounds) {
  for (const auto& [low, high] : {std::pair(-120, -7), {-15, 103}, {0, 0}, {99, 100}}) {
    const Grammar grammar = json(fmt::format(
        R"({{"type": "integer", "minimum": {}, "exclusiveMaximum": {}}})", low, high + 1));
    for (int value = -130; value < 130; ++value) {
      EXPECT_EQ(takes(grammar, std::to_string(value)), value >= low && value <= high) << value;
    }
  }
  check(json(R"({"type": "number", "minimum": 0.1, "exclusiveMaximum": 1})"),
        {"0.1", "0.10", "0.999"}, {"0.09", "1", "1.0", "0.99999999999999999", "0.5e1", "-0.5"});
}

TEST_F(GrammarTest, SpellsConstants) {
  check(json(R"({"enum": [1, 12, "a\",b", "a", {"k": [1, "\\"]}, "too long"], "maxLength": 4})"),
        {"1", "12", R"("a")", R"("a\",b")", R"({"k": [1,"\\"]})"},
        {"2", R"("a\", b")", R"("too long")"});
}

TEST_F(GrammarTest, FollowsPatterns) {
  check(json(R"({"pattern": "^[A-Z]{2}-\\d+(\"|\\n)?$"})"),
        {R"("AB-12")", R"("AB-1\"")", R"("AB-1\n")"}, {R"("AB-")", R"("xAB-1")", R"("AB-١")"});
  check(json(R"({"pattern": "b|^é$", "maxLength": 3})"), {R"("🦉ab")", R"("é")"},
        {R"("éa")", R"("aaab")"});
  check(json(R"({"pattern": "^(?!.*\\.\\.)(?=.*\\p{Lu})[^\\s]+$"})"), {R"("a.É")"},
        {R"("a..B")", R"("ab")", R"("A b")"});
  EXPECT_FALSE(after(json(R"({"pattern": "b$", "maxLength": 2})"), "\"a\xC3"));
}

TEST_F(GrammarTest, HoldsOtherKeysToTheirPatterns) {
  check(
      json(
          R"({"properties": {"x-a": {"minimum": 5}}, "patternProperties": {"^x-": {"type": "integer"}}, "minProperties": 1})"),
      {R"({"x-a":5,"x-b":1})", R"({"x-":1})"},
      {"{}", R"({"x-a":1})", R"({"x-a":5.5})", R"({"x-b":null})", R"({"y":1})"});
}

TEST_F(GrammarTest, KeepsAFewConstantsUnique) {
  const Grammar grammar =
      json(R"({"items": {"enum": [1, 12, "a"]}, "uniqueItems": true, "minItems": 2})");
  EXPECT_TRUE(grammar.is_exact());
  check(grammar, {"[12, 1]", R"(["a",1,12])"}, {"[1]", "[1,1]", "[1,12,1]"});
}

TEST_F(GrammarTest, ChecksAfterwardsWhatMasksCannotHold) {
  const std::array<std::string, 4> cases[] = {
      {"uniqueItems", "true", "[[1, 2], [2, 1]]", "[1, 1.0]"},
      {"multipleOf", "0.1", "0.3", "0.35"},
      {"oneOf", R"([{"type": "integer"}, {"type": "number"}])", "1.5", "1"},
      {"not", R"({"required": ["a"]})", "{}", R"({"a": 1})"},
      {"contains", R"({"const": 1})", "[2, 1]", "[2]"},
      {"maxProperties", "1", R"({"a": 1})", R"({"a": 1, "b": 1})"}};
  for (const std::array<std::string, 4>& each : cases) {
    const Grammar grammar = json(fmt::format(R"({{"{}": {}}})", each[0], each[1]));
    EXPECT_NO_THROW(grammar.check(each[2]));
    EXPECT_THAT(test::error_of([&] { grammar.check(each[3]); }),
                HasSubstr("'" + each[0] + "' at #"));
  }
}

TEST_F(GrammarTest, ReadsOlderDraftsAndSkipsNotes) {
  check(
      json(
          R"({"id": "http://a.example/s#", "x": 1, "items": [{"$ref": "#n"}, {"$ref": "http://a.example/s#/definitions/n"}],
                 "additionalItems": false,
                 "definitions": {"n": {"id": "#n", "type": "integer", "format": "int32", "minimum": 1, "exclusiveMinimum": true}}})"),
      {"[2, 3]"}, {"[1]", "[2, 1]", "[2, 3, 4]"});
}

TEST_F(GrammarTest, AmbiguityDoesNotGrowWithDepth) {
  const Grammar grammar = json(R"({"anyOf": [
      {"type": "array", "prefixItems": [{"$ref": "#"}, {"const": 1}], "items": false},
      {"type": "array", "prefixItems": [{"$ref": "#"}, {"const": 2}], "items": false}]})");
  std::string text = std::string(100, '[') + "]";
  for (int depth = 1; depth < 100; ++depth) text += depth % 3 == 0 ? ",1]" : ",2]";
  check(grammar, {text}, {text + "]"});
}

TEST_F(GrammarTest, NamesWhatItRefuses) {
  const std::pair<std::string, std::string> cases[] = {
      {R"j({"properties": {"a": {"pattern": "(a)\\1"}}})j",
       "'pattern' at #/properties/a cannot be enforced: it has \\1"},
      {R"({"pattern": "(?<=a)b"})", "it looks behind"},
      {R"({"pattern": "a(?=b)c"})", "it looks ahead"},
      {R"({"pattern": "[a"})", "it ends too soon"},
      {R"({"pattern": "a.{40}$"})", "more than the limit"},
      {R"({"$ref": "#/$defs/A", "$defs": {"A": {"unevaluatedItems": false}}})",
       "'unevaluatedItems' at #/$defs/A cannot"},
      {R"({"type": "string", "format": "date", "maxLength": 5})", "allows nothing"},
      {R"({"$ref": "other.json"})", "'$ref' at # must be a pointer"},
      {R"({"$ref": "#/no"})", "names #/no, which is not there"},
      {R"({"anyOf": [{"$ref": "#"}]})", "is part of a loop"},
      {R"({"type": "text"})", "'type' at # must be"},
      {R"({"properties": {"a\nb": 1}})", "#/properties/a\\nb"},
      {R"({"minLength": -1})", "'minLength' at # must be"},
      {R"({"minimum": 2, "maximum": 1})", "'minimum' at # is above"},
      {R"({"type": "integer", "minimum": 1.2, "maximum": 1.8})", "allows nothing"},
      {R"({"properties": {"a": {"$ref": "#"}}, "required": ["a"], "type": "object"})",
       "allows nothing"},
      {R"({"prefixItems": [{}], "items": false, "minItems": 3})", "allows nothing"},
      {"3", "must be an object or a boolean"}};
  for (const auto& [schema, message] : cases) EXPECT_THAT(refusal(schema), HasSubstr(message));
}

TEST_F(GrammarTest, HasLimits) {
  const auto list = [](const std::string& item, int count) {
    std::string text = "[" + item;
    while (--count > 0) text += "," + item;
    return text + "]}";
  };
  EXPECT_THAT(refusal(R"({"enum": )" + list("1", 100'000)), HasSubstr("100000 values"));
  EXPECT_THAT(refusal(R"({"const": ")" + std::string(250'000, 'a') + "\"}"),
              HasSubstr("250000 states"));
  EXPECT_THAT(refusal(R"({"allOf": )" + list(R"({"anyOf": [{}, {}]})", 40)),
              HasSubstr("1000 alternatives"));
}

TEST_F(GrammarTest, ADamagedSchemaIsRefusedOrCanBeFollowed) {
  const Texts values = {
      "null", "true", "false",  "0",          "2",         "-1.5",     "1e300",
      "[]",   "{}",   R"("#")", R"("array")", R"("date")", R"(["a"])", R"({"$ref": "#"})"};
  const Texts keys = {"type",
                      "enum",
                      "const",
                      "$ref",
                      "anyOf",
                      "oneOf",
                      "allOf",
                      "items",
                      "prefixItems",
                      "minItems",
                      "maxItems",
                      "minLength",
                      "maxLength",
                      "minimum",
                      "exclusiveMaximum",
                      "format",
                      "properties",
                      "required",
                      "additionalProperties",
                      "propertyNames",
                      "discriminator",
                      "nullable",
                      "pattern",
                      "patternProperties",
                      "uniqueItems",
                      "not",
                      "if",
                      "multipleOf",
                      "minProperties",
                      "dependencies",
                      "contains"};
  std::mt19937 random(6);
  const std::function<std::string(int)> schema = [&](int depth) {
    std::string text;
    for (int count = 1 + random() % 2; count > 0; --count) {
      const int kind = depth == 0 ? 3 : random() % 6;
      text += fmt::format(R"(,"{}":)", keys[random() % keys.size()]);
      text += kind == 0   ? schema(depth - 1)
              : kind == 1 ? "[{}," + schema(depth - 1) + "]"
              : kind == 2 ? R"({"a":)" + schema(depth - 1) + "}"
                          : values[random() % values.size()];
    }
    return "{" + text.substr(1) + "}";
  };
  test::Walker walker(tokenizer, 6);
  int followed = 0;
  for (int round = 0; round < 4000; ++round) {
    const std::string text = schema(2);
    try {
      Matcher matcher(json(text), index);
      for (int step = 0; step < 20; ++step) matcher.accept(walker.choose(matcher.allowed(), step));
      ++followed;
    } catch (const Error& error) {
      ASSERT_NE(dynamic_cast<const UsageError*>(&error), nullptr) << text;
    }
  }
  EXPECT_GT(followed, 200);
}

TEST_F(GrammarTest, AMaskAgreesWithTheTokensBytes) {
  const Grammar grammars[] = {
      json(
          R"({"items": {"anyOf": [{"type": "string", "minLength": 2, "maxLength": 3}, {"const": "abcd"}]}})"),
      json(R"({"type": "string", "maxLength": 41})"), json(R"({"type": "object"})"),
      json(R"({"type": "string", "pattern": "b.*é", "maxLength": 9})"),
      Grammar::text_or_tool_calls(kQwen, parsed(kTools), true).after_thinking(kQwen, false)};
  test::Walker walker(tokenizer, 6);
  for (int round = 0; round < 30; ++round) {
    const Grammar& grammar = grammars[round % 5];
    Matcher matcher(grammar, index);
    std::string text;
    for (int step = 0; step < 12; ++step) {
      const std::vector<std::uint32_t> mask = matcher.allowed();
      ASSERT_EQ(mask.size(), 11);
      for (Token token = kOtherSpecial; token < 330; ++token) {
        const std::string bytes = tokenizer.token_bytes(token);
        ASSERT_EQ(has(mask, token),
                  token > kOtherSpecial && !bytes.empty() && after(grammar, text + bytes))
            << text << " and " << bytes;
      }
      const Token token = walker.choose(mask, step);
      if (token == kEos) break;
      matcher.accept(token);
      text += tokenizer.token_bytes(token);
    }
  }
}

TEST_F(GrammarTest, EndsOnlyWhenComplete) {
  Matcher matcher(json(R"({"const": 1})"), index);
  for (const Token token : {kEos, Token{'2'}, -1, 329, 999}) {
    EXPECT_THROW(matcher.accept(token), Error);
  }
  matcher.accept('1');
  std::vector<std::uint32_t> only_eos(11);
  only_eos[kEos / 32] = 1;
  EXPECT_EQ(matcher.allowed(), only_eos);
  EXPECT_THROW(TokenIndex(tokenizer, 200, {kEos}), Error);
  Matcher mute(json(R"({"const": 1})"),
               std::make_shared<const TokenIndex>(tokenizer, 5, std::vector{0}));
  EXPECT_THAT(test::error_of([&] { mute.allowed(); }), HasSubstr("cannot spell"));
}

TEST_F(GrammarTest, OutlivesItsCacheOfStates) {
  const Grammar grammar = json(R"({"items": {"type": "string", "maxLength": 5000}})");
  check(grammar, {"[\"" + std::string(5000, 'a') + "\"]"},
        {"[\"" + std::string(5001, 'a') + "\"]"});
}

TEST_F(GrammarTest, ForcedCallsAreWhatTheParserReads) {
  test::Walker walker(tokenizer, 6);
  for (int round = 0; round < 280; ++round) {
    const ReplySyntax& syntax = *test::kWithCalls[round % 7];
    const bool several = round % 2 == 0;
    Matcher matcher(Grammar::tool_calls(syntax, parsed(kTools), several), index);
    std::string text;
    for (Token token = 0; (token = walker.choose(matcher.allowed(), 20)) != kEos;) {
      matcher.accept(token);
      text += tokenizer.token_bytes(token);
    }
    ReplyParser parser(test::format_of(syntax));
    const std::vector<ReplyDelta> deltas = parser.push(text);
    ASSERT_TRUE(parser.finish().empty() && parser.calls_complete()) << text;
    EXPECT_TRUE(deltas.size() == 2 || several) << text;
    for (std::size_t at = 0; at < deltas.size(); at += 2) {
      const OrderedJson arguments = parsed(deltas.at(at + 1).text);
      EXPECT_EQ(arguments.value("n", OrderedJson()).is_number(), deltas[at].text == "f") << text;
      EXPECT_TRUE(arguments.value("s", OrderedJson("")).is_string()) << text;
    }
  }
  EXPECT_THROW(Grammar::tool_calls(kNoCalls, parsed(kTools), true), UsageError);
  const OrderedJson bad =
      parsed(R"([{"function": {"name": "f", "parameters": {"$dynamicRef": "#"}}}])");
  EXPECT_THAT(test::error_of([&] { Grammar::tool_calls(kQwen, bad, true); }),
              HasSubstr("'$dynamicRef' at tools[0].function.parameters"));
}

TEST_F(GrammarTest, TextIsFreeUntilACallOpens) {
  const std::string call = R"({"name": "f", "arguments": {"n": 1}})";
  const std::string tagged = "<tool_call>\n" + call + "\n</tool_call>";
  check(Grammar::text_or_tool_calls(kQwen, parsed(kTools), true),
        {"", "a <tool_", "So <" + tagged + "\n" + tagged},
        {"<tool_call>", "<<tool_call> no", tagged + " and"});
  check(Grammar::text_or_tool_calls(kMistral, parsed(kTools), false),
        {"[1]", "a[TOOL_CALLS][" + call + "]"},
        {"[TOOL_CALLS][]", "[TOOL_CALLS][" + call + "," + call + "]"});
  check(Grammar::text_or_tool_calls(kLlama3, parsed(kTools), true),
        {R"({"age": 1)", R"(a {"name")", R"({"name": "Ann"})",
         R"(<|python_tag|>{"name": "go", "parameters": {}})",
         R"({"type": "function", "name": "f", "parameters": {"n": 1}})"},
        {R"(  {  "name": "f", "parameters": {}})",
         R"({"type": "function", "name": "f", "parameters": {}})", "<|python_tag|>x"});
  const std::string next = "<|end|><|start|>assistant",
                    to_f = " to=functions.f<|channel|>commentary json<|message|>";
  check(Grammar::text_or_tool_calls(kHarmony, parsed(kTools), true).after_thinking(kHarmony, false),
        {"<|channel|>final<|message|>a",
         "<|channel|>analysis<|message|>a" + next + to_f + R"({"n": 1})",
         "<|channel|>commentary<|message|>a" + next + to_f + R"({"n": 1})"},
        {"a", to_f + "{}", "<|channel|>commentary<|message|>a" + next + to_f + "{}"});
}

TEST_F(GrammarTest, HoldsStringsThatHaveNoEscapes) {
  const OrderedJson tools = parsed(R"([{"function": {"name": "f", "parameters": {"properties": {
      "s": {"type": "string", "maxLength": 14}, "e": {"enum": ["a\"b", 1, {"k": ["c"]}]}},
      "additionalProperties": {"type": "boolean"}}}}])");
  const auto tags = [](const std::string& key, const std::string& value) {
    return "<tool_call>\n<function=f>\n<parameter=" + key + ">\n" + value +
           "\n</parameter>\n</function>\n</tool_call>";
  };
  check(Grammar::tool_calls(kQwen35, tools, false),
        {tags("s", ""), tags("s", "\"é🦉\n</p>\\<<</p"), tags("e", "a\"b"), tags("e", "1"),
         tags("se", "True")},
        {tags("s", std::string(15, 'a')), tags("s", "<</parameter>"), tags("s", "\xC3"),
         tags("s", "\xED\xA0\x80"), tags("e", "true"), tags("x", "1")});
  const auto braces = [](const std::string& inside) {
    return "<|tool_call>call:f{" + inside + "}<tool_call|>";
  };
  check(Grammar::tool_calls(kGemma4, tools, false),
        {braces(R"(e:{k:[<|"|>c<|"|>]},s:<|"|>"<|<|"|>,x:true)"), braces("")},
        {braces(R"(s:<|"|><|"|>,e:1)"), braces(R"(s:"a")"), braces("s:true"),
         braces(R"(s:<|"|><|"|><|"|>)")});
}

TEST_F(GrammarTest, AnAnswerGoesInItsChannel) {
  check(json(R"({"const": 1})").as_answer(kHarmony), {"<|channel|>final<|message|>1"}, {"1"});
}

TEST_F(GrammarTest, AMarkersSpecialTokenStandsOnlyForTheMarker) {
  const Grammar grammar = Grammar::tool_calls(kMistral, parsed(kTools), true);
  EXPECT_TRUE(has(after(grammar, "")->allowed(), kCallsToken));
  const std::string open = R"([TOOL_CALLS][{"name": "f", "arguments": {"n": 1, "s": ")";
  EXPECT_FALSE(has(after(grammar, open)->allowed(), kCallsToken));
}

TEST_F(GrammarTest, CombinesGrammars) {
  const Grammar both =
      Grammar::either(json(R"({"items": {"const": 1}})"), json(R"({"items": {"const": 2}})"));
  check(both, {"[1, 1]", "[2, 2]"}, {"[1, 2]"});
  check(both.after_thinking(kQwen, false), {"[1]", "<think>a <</think>\n\n[2]"},
        {"<think>[1]", "a</think>[1]"});
  check(both.after_thinking(kQwen, true), {"a</think>[1]"}, {"[1]", "</think></think>[1]"});
}

}  // namespace
}  // namespace pd
