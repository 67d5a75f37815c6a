#include "text/reply/reply.h"

#include <random>

#include "base/files.h"
#include "base/utf8.h"
#include "support/support.h"
#include "text/chat/chat_template.h"
#include "text/tokenizer/description.h"
#include "text/tokenizer/tokenizer.h"

namespace pd {
namespace {

using enum ToolStyle;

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

std::string parse(ToolStyle style, const std::string& text, bool thinking = false) {
  return joined({style, {"f", "go"}, thinking}, {text});
}

TEST(ReplyParser, SplitsOffReasoning) {
  EXPECT_EQ(parse(kNone, "\n<think>\na <b\n</think>\n\nc d\n"), "«R»a <b«T»c d\n");
  EXPECT_EQ(parse(kNone, "\na</think> b", true), "«R»a«T»b");
  EXPECT_EQ(parse(kNone, "<think>a</think>b", true), "«R»a«T»b");
  EXPECT_EQ(parse(kNone, "<think>\n\n</think>\n\nb"), "«T»b");
  EXPECT_EQ(parse(kNone, "<think>cut </thi"), "«R»cut </thi");
  EXPECT_EQ(parse(kQwen, R"(<think><tool_call>{"name": "f"})"), R"(«R»<tool_call>{"name": "f"})");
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

TEST(ReplyParser, GivesBackWhatIsNoCall) {
  const std::pair<ToolStyle, std::string> texts[] = {
      {kNone, R"( a <think> <tool_call>{"name": "f", "arguments": {}} )"},
      {kQwen, R"(a <tool_call> {"name": "other", "arguments": {}} </tool_call> b)"},
      {kQwen, R"(<tool_call>{"name": "f", "arguments": 3}</tool_call>)"},
      {kQwen, "use <tool_call> or <<tool_c"},
      {kLlama3, R"({"name": "f", "age": 3})"},
      {kLlama3, R"({"name": "f"})"},
      {kLlama3, R"({"parameters": {}, "name": "f"})"},
      {kLlama3, R"(Say {"name": "f", "parameters": {}})"},
      {kLlama3, "<|python_tag|>print(1)"},
      {kMistral, "[1] [TOOL_CALLS][] é"}};
  for (const auto& [style, text] : texts) EXPECT_EQ(parse(style, text), "«T»" + text);
}

TEST(ReplyParser, KnowsACallThatWasCutShort) {
  EXPECT_EQ(parse(kQwen, R"(<tool_call>{"name": "f", "arguments": {"a)"), R"(«N»f«A»{"a)");
  EXPECT_EQ(parse(kMistral, R"([TOOL_CALLS][{"name": "f"}, {"na)"), R"(«N»f«A»{}«T», {"na)");
}

TEST(ReplyParser, HoldsNothingBackWithoutCause) {
  ReplyParser call({kQwen, {"f"}});
  EXPECT_EQ(call.push(R"(<tool_call>{"name": "f", "arguments": {)").size(), 2);
  EXPECT_EQ(call.push(R"("a)").at(0).text, R"("a)");
  EXPECT_EQ(ReplyParser({kLlama3, {"f"}}).push(R"({"ci)").at(0).text, R"({"ci)");
}

TEST(ReplyParser, GivesTheSameWhereverTheTextIsCut) {
  std::vector<std::string> words = {R"({"name": "f", "arguments": {)",
                                    R"({"name": "go"})",
                                    R"("name": "f")",
                                    R"("parameters": {)",
                                    "}}",
                                    "{",
                                    "}",
                                    "[",
                                    "]",
                                    ",",
                                    "\"",
                                    "\\",
                                    " ",
                                    "\n",
                                    "<",
                                    "</t",
                                    "é",
                                    "🦉",
                                    "a"};
  words.insert(words.end(), kMarkers.begin(), kMarkers.end());
  std::mt19937 random(6);
  int complete = 0;
  for (int round = 0; round < 4000; ++round) {
    const ReplyFormat format = {static_cast<ToolStyle>(round % 4), {"f", "go"}, round % 7 == 0};
    std::string text = round % 3 != 0 ? "" : std::string(kMarkers[2 + random() % 4]);
    for (int count = random() % 14; count > 0; --count) text += words[random() % words.size()];
    std::vector<std::string> pieces(1);
    for (const char byte : text) {
      if ((byte & 0xC0) != 0x80 && random() % (1 + round % 5) == 0) pieces.emplace_back();
      pieces.back() += byte;
    }
    const std::string whole = joined(format, {text});
    ASSERT_EQ(joined(format, pieces), whole) << text;
    complete += whole.ends_with("✓");
    if (!format.starts_thinking && whole.find("«N»") == std::string::npos &&
        text.find(kThinkOpen) == std::string::npos && !text.empty()) {
      ASSERT_EQ(whole, "«T»" + text);
    }
  }
  EXPECT_GT(complete, 20);
}

ToolStyle style_of(const std::string& source) {
  return find_tool_style(*ChatTemplate::from_sources(
      {"test", {{"default", source}}, {{"bos_token", "<s>"}, {"eos_token", "</s>"}}}));
}

TEST(ToolStyle, FollowsWhatATemplateWrites) {
  const auto writing = [](const std::string& call) {
    return "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}" + call +
           "{% endfor %}{% endfor %}{% if add_generation_prompt %}<think>{% endif %}";
  };
  const std::string tools = "{{ tools | tojson }}", call = "{{ c.function | tojson }}";
  EXPECT_EQ(style_of(tools + writing("<tool_call>" + call)), kQwen);
  EXPECT_EQ(style_of(tools + writing("[TOOL_CALLS][" + call + "]")), kMistral);
  EXPECT_EQ(style_of(tools + writing(call)), kLlama3);
  EXPECT_EQ(style_of(tools + writing("<call>" + call)), kNone);
  EXPECT_EQ(style_of(tools + writing("<tool_call>{{ c.function.name }}")), kNone);
  EXPECT_EQ(style_of(writing("<tool_call>" + call)), kNone);
  EXPECT_EQ(style_of("{{ raise_exception('no') }}"), kNone);
}

TEST(ToolStyle, OfRealTemplates) {
  const auto data = test::public_data();
  if (!data) GTEST_SKIP() << "PD_TEST_DATA does not name a folder of public templates";
  const std::pair<std::string, ToolStyle> styles[] = {
      {"Qwen-Qwen2.5-7B-Instruct", kQwen},
      {"Qwen-Qwen3-0.6B", kQwen},
      {"meta-llama-Llama-3.1-8B-Instruct", kLlama3},
      {"meta-llama-Llama-3.2-3B-Instruct", kLlama3},
      {"mistralai-Mistral-Nemo-Instruct-2407", kMistral},
      {"HuggingFaceTB-SmolLM3-3B", kNone},
      {"deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", kNone}};
  for (const auto& [name, style] : styles) {
    EXPECT_EQ(style_of(read_file(*data / "templates" / (name + ".jinja"))), style) << name;
  }
}

TEST(Reply, OnlyAPromptsEndOpensThinking) {
  EXPECT_TRUE(opens_thinking("assistant\n<think>\n"));
  EXPECT_FALSE(opens_thinking("assistant\n<think>\n\n</think>\n\n"));
  EXPECT_FALSE(opens_thinking("user\nWhat is <think>?\nassistant\n"));
  EXPECT_FALSE(opens_thinking(" "));
}

TEST(Reply, MarkerTokensAreTheSpecialOnes) {
  const Tokenizer tokenizer(TokenizerDescription{
      .vocabulary = {"a"},
      .added_tokens = {{1, "</s>", true}, {2, "[TOOL_CALLS]", true}, {3, "<think>", false}}});
  EXPECT_EQ(marker_tokens(tokenizer), std::vector<Token>{2});
}

}  // namespace
}  // namespace pd
