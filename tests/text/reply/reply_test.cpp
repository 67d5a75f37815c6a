#include "text/reply/reply.h"

#include <random>

#include "base/utf8.h"
#include "support/support.h"
#include "syntaxes.h"

namespace pd {
namespace {

using test::format_of, test::kGemma4, test::kHarmony, test::kLfm, test::kLlama3, test::kMistral,
    test::kNoCalls, test::kQwen, test::kQwen35;

// The joined deltas, each run opened by «T» for text, «R»easoning, «N»ame or «A»rguments, and then
// a tick if the calls are complete.
std::string joined(const ReplyFormat& format, const std::vector<std::string>& pieces) {
  ReplyParser parser(format);
  std::string result;
  int last = -1;
  const auto add = [&](const std::vector<ReplyDelta>& deltas) {
    for (const ReplyDelta& delta : deltas) {
      EXPECT_FALSE(delta.text.empty());
      EXPECT_EQ(valid_utf8_prefix(delta.text), delta.text.size());
      const int kind = static_cast<int>(delta.kind);
      if (kind != last) result += std::string("«") + "TRNA"[kind] + "»";
      last = kind;
      result += delta.text;
    }
  };
  for (const std::string& piece : pieces) add(parser.push(piece));
  add(parser.finish());
  return parser.calls_complete() ? result + "✓" : result;
}

std::vector<std::string> characters_of(const std::string& text) {
  std::vector<std::string> pieces;
  for (const char byte : text)
    ((byte & 0xC0) == 0x80 ? pieces.back() : pieces.emplace_back()) += byte;
  return pieces;
}

std::string parse(const ReplySyntax& syntax, const std::string& text, bool thinking = false) {
  std::string whole = joined(format_of(syntax, thinking), {text});
  EXPECT_EQ(joined(format_of(syntax, thinking), characters_of(text)), whole);
  return whole;
}

TEST(ReplyParser, SplitsOffReasoning) {
  EXPECT_EQ(parse(kNoCalls, "\n<think>\na <b\n</think>\n\nc d\n"), "«R»a <b«T»c d\n");
  EXPECT_EQ(parse(kNoCalls, "\na</think> b", true), "«R»a«T»b");
  EXPECT_EQ(parse(kNoCalls, "<think>a</think>b", true), "«R»a«T»b");
  EXPECT_EQ(parse(kNoCalls, "<think>\n\n</think>\n\nb"), "«T»b");
  EXPECT_EQ(parse(kNoCalls, "<think>cut </thi"), "«R»cut </thi");
}

TEST(ReplyParser, ACallInAThoughtCountsOnlyIfTheModelEndsWithIt) {
  const std::string call = R"(<tool_call>{"name": "f", "arguments": {}}</tool_call>)";
  EXPECT_EQ(parse(kQwen, "<think>a " + call), "«R»a«N»f«A»{}✓");
  EXPECT_EQ(parse(kQwen, "<think>a " + call + " no"), "«R»a " + call + " no");
  EXPECT_EQ(parse(kQwen, "<think>" + call + "</think>b"), "«R»" + call + "«T»b");
  ReplyParser cut_short(format_of(kQwen, true));
  cut_short.push(call);
  EXPECT_EQ(cut_short.finish(false).at(0).text, call);
  EXPECT_FALSE(cut_short.calls_complete());
}

TEST(ReplyParser, ReadsQwenCalls) {
  EXPECT_EQ(parse(kQwen,
                  "Well.\n<tool_call>\n"
                  R"({"name": "f", "arguments": {"a": ["}\"</tool_call>"]}})"
                  "\n</tool_call>\n<tool_call>"
                  R"({"arguments": {"b": 1}, "name": "go"})"
                  "</tool_call>\n"),
            R"(«T»Well.«N»f«A»{"a": ["}\"</tool_call>"]}«N»go«A»{"b": 1}✓)");
  EXPECT_EQ(parse(kQwen, R"(<tool_call>{"name": "f"}</tool_call> Done)"), "«N»f«A»{}«T»Done✓");
  EXPECT_EQ(parse(kQwen, R"(<tool_call>{"name": "f", "arguments": {}</tool_call>)"), "«N»f«A»{}✓");
}

TEST(ReplyParser, ReadsLlama3Calls) {
  for (const std::string start : {"{", " <|python_tag|>{", R"({"type": "function", )"}) {
    EXPECT_EQ(parse(kLlama3, start + R"("name": "f", "parameters": {"é": 1}})"),
              R"(«N»f«A»{"é": 1}✓)");
  }
}

TEST(ReplyParser, ReadsMistralCalls) {
  EXPECT_EQ(parse(kMistral, R"([TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "abc123XYZ"}, )"
                            R"({"name": "go", "arguments": {"a": [1]}}])"),
            R"(«N»f«A»{}«N»go«A»{"a": [1]}✓)");
}

TEST(ReplyParser, ValuesBetweenTagsTakeTheirTypesFromTheSchema) {
  const auto read = [](const std::string& key, const std::string& value) {
    const std::string all = parse(kQwen35, "<tool_call>\n<function=f>\n<parameter=" + key + ">\n" +
                                               value + "\n</parameter>\n</function>\n</tool_call>");
    const std::size_t open = all.find('{');
    return Json::parse(all.substr(open, all.rfind('}') + 1 - open)).at(key);
  };
  EXPECT_EQ(read("n", "7"), 7);
  for (const std::string text : {"7", "True", "[1]", "", " a\n", "\"é\\n\"", "a </parameter> b"})
    EXPECT_EQ(read("s", text), text);
  EXPECT_EQ(read("unlisted", "False"), false);
  EXPECT_EQ(read("unlisted", "['a', None]"), Json::array({"a", nullptr}));
  EXPECT_EQ(read("unlisted", "[a link](b)"), "[a link](b)");
}

TEST(ReplyParser, ReadsGemma4Calls) {
  EXPECT_EQ(parse(kGemma4,
                  "<|channel>thought\na\n<channel|><|tool_call>call:f{n:1,s:<|\"|>\"}\n<|\"|>}<"
                  "tool_call|><|tool_call>call:go{}<tool_call|>"),
            R"(«R»a«N»f«A»{"n":1,"s":"\"}\n"}«N»go«A»{}✓)");
}

TEST(ReplyParser, ReadsPythonCalls) {
  EXPECT_EQ(
      parse(
          kLfm,
          R"(<|tool_call_start|>[f(s='it\'s', o={'k': [True, None]}), go()]<|tool_call_end|>So.)"),
      R"(«N»f«A»{"s":"it's", "o":{"k": [true, null]}}«N»go«A»{}«T»So.✓)");
}

TEST(ReplyParser, ReadsChannels) {
  const std::string thought = "<|channel|>analysis<|message|>a<|end|><|start|>assistant";
  EXPECT_EQ(parse(kHarmony, thought + "<|channel|>final<|message|>to=functions.f"),
            "«R»a«T»to=functions.f");
  EXPECT_EQ(parse(kHarmony,
                  thought + "<|channel|>commentary<|message|>b<|end|><|start|>assistant"
                            "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}"),
            "«R»a«T»b«N»f«A»{}✓");
}

TEST(ReplyParser, MendsWhatModelsGetWrong) {
  const std::pair<std::string, std::string> arguments[] = {
      {"{\"s\": \"a\nb\"}", R"({"s": "a\nb"})"},
      {R"({"s": "\d",})", R"({"s": "\\d"})"},
      {R"("{\"n\": 1}")", R"({"n": 1})"}};
  for (const auto& [written, meant] : arguments) {
    EXPECT_EQ(parse(kQwen, R"(<tool_call>{"name": "f", "arguments": )" + written + "}</tool_call>"),
              "«N»f«A»" + meant + "✓");
  }
  EXPECT_EQ(parse(kQwen, R"({"name": "f", "arguments": {}})"), "«N»f«A»{}✓");
}

TEST(ReplyParser, GivesBackWhatIsNoCall) {
  const std::pair<ReplySyntax, std::string> texts[] = {
      {kNoCalls, R"( a <think> <tool_call>{"name": "f", "arguments": {}} )"},
      {kQwen, R"(a <tool_call> {"name": "other", "arguments": {}} </tool_call> b)"},
      {kQwen, R"(<tool_call>{"name": "f", "arguments": 3}</tool_call>)"},
      {kQwen, "use <tool_call> or <<tool_c"},
      {kLlama3, R"({"name": "f", "age": 3})"},
      {kLlama3, R"({"name": "f"})"},
      {kLlama3, R"({"parameters": {}, "name": "f"})"},
      {kLlama3, R"(Say {"name": "f", "parameters": {}})"},
      {kLlama3, "<|python_tag|>print(1)"},
      {kMistral, "[1] [TOOL_CALLS][] é"}};
  for (const auto& [syntax, text] : texts) EXPECT_EQ(parse(syntax, text), "«T»" + text);
}

TEST(ReplyParser, KnowsACallThatWasCutShort) {
  EXPECT_EQ(parse(kQwen, R"(<tool_call>{"name": "f", "arguments": {"a)"), R"(«N»f«A»{"a)");
  EXPECT_EQ(parse(kMistral, R"([TOOL_CALLS][{"name": "f"}, {"na)"), R"(«N»f«A»{}«T», {"na)");
}

TEST(ReplyParser, HoldsNothingBackWithoutCause) {
  ReplyParser call(format_of(kQwen));
  EXPECT_EQ(call.push(R"(<tool_call>{"name": "f", "arguments": {)").size(), 2);
  EXPECT_EQ(call.push(R"("a)").at(0).text, R"("a)");
  EXPECT_EQ(ReplyParser(format_of(kLlama3)).push(R"({"ci)").at(0).text, R"({"ci)");
}

TEST(ReplyParser, GivesTheSameWhereverTheTextIsCut) {
  const std::vector<std::string> words = {R"({"name": "f", "arguments": {)",
                                          R"({"name": "go"})",
                                          R"("name": "f")",
                                          R"("parameters": {)",
                                          "}}",
                                          "{",
                                          "}",
                                          "[",
                                          "]",
                                          "(",
                                          ")",
                                          ",",
                                          ":",
                                          "=",
                                          "\"",
                                          "'",
                                          "\\",
                                          "\\ud83e",
                                          " ",
                                          "\n",
                                          "<",
                                          "</t",
                                          "é",
                                          "🦉",
                                          "a",
                                          "7",
                                          "<think>",
                                          "</think>",
                                          "<tool_call>",
                                          "</tool_call>",
                                          "<parameter=s>",
                                          "<parameter=o>",
                                          "</parameter>",
                                          "</function></tool_call>",
                                          "<|\"|>"};
  // For each of kWithCalls.
  const std::string openings[] = {"<tool_call>",
                                  "<|python_tag|>",
                                  "[TOOL_CALLS][",
                                  "<tool_call><function=f><parameter=o>",
                                  "<|tool_call>call:f{",
                                  "<|tool_call_start|>[f(",
                                  "to=functions.f<|channel|>commentary json<|message|>{"};
  std::mt19937 random(6);
  int complete = 0;
  for (int round = 0; round < 20000; ++round) {
    const ReplyFormat format = format_of(*test::kWithCalls[round % 7], round % 11 == 0);
    std::string text = round % 3 == 0 ? "" : openings[round % 7];
    for (int count = random() % 14; count > 0; --count) text += words[random() % words.size()];
    std::vector<std::string> pieces(1);
    for (const char byte : text) {
      if ((byte & 0xC0) != 0x80 && random() % (1 + round % 5) == 0) pieces.emplace_back();
      pieces.back() += byte;
    }
    const std::string whole = joined(format, {text});
    ASSERT_EQ(joined(format, pieces), whole) << text;
    if (whole.ends_with("✓")) {
      ++complete;
      const std::size_t start = whole.find("«A»") + std::string_view("«A»").size();
      ASSERT_TRUE(Json::accept(
          whole.substr(start, std::min(whole.find("«", start), whole.find("✓")) - start)))
          << text;
    }
    if (!format.starts_thinking && whole.find("«N»") == std::string::npos &&
        text.find("<think>") == std::string::npos && !text.empty()) {
      ASSERT_EQ(whole, "«T»" + text);
    }
  }
  EXPECT_GT(complete, 1000);
}

}  // namespace
}  // namespace pd
