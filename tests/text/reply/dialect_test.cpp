#include "text/reply/dialect.h"

#include <nlohmann/json.hpp>

#include "base/files.h"
#include "support/support.h"

namespace pd {
namespace {

using testing::HasSubstr;

Dialect dialect_of(const std::string& source) {
  const std::vector<std::string> ends = {"</s>",    "<|im_end|>",      "<|eot_id|>",
                                         "<|eot|>", "<|call|>",        "<|return|>",
                                         "<turn|>", "<|tool_response>"};
  return {*ChatTemplate::from_sources(
              {"test", {{"default", source}}, {{"bos_token", "<s>"}, {"eos_token", "</s>"}}}),
          ends};
}

constexpr std::string_view kShowsTools = "{{ tools | tojson if tools }}";

std::string writing(const std::string& call) {
  return "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% for c in m.tool_calls or [] %}" +
         call +
         "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}";
}

std::optional<CallSyntax> calls_of(const std::string& call) {
  return dialect_of(std::string(kShowsTools) + writing(call)).syntax()->calls;
}

TEST(Dialect, LearnsMarkersThatItHasNeverSeen) {
  const std::optional<CallSyntax> object = calls_of("<run>{{ c.function | tojson }}</run>");
  ASSERT_TRUE(object && object->is_object());
  EXPECT_EQ(object->openings.front(), "<run>");
  EXPECT_EQ(object->close, "</run>");

  const std::optional<CallSyntax> tagged = calls_of(
      "<do {{ c.function.name }}>{% for k, v in c.function.arguments | items %}<with {{ k }}>"
      "{{ v if v is string else v | tojson }}</with>{% endfor %}</do>");
  ASSERT_TRUE(tagged && tagged->notation == Notation::kTagged);
  EXPECT_EQ(tagged->text_key, "<with \2>");
}

TEST(Dialect, HasNoCallsThatItCannotReadBack) {
  EXPECT_FALSE(calls_of("<run>{{ c.function.name }}</run>"));
  EXPECT_FALSE(
      calls_of("<run>{{ c.function.name }} {{ c.function.arguments.values() | join(' ') }}</run>"));
  EXPECT_FALSE(dialect_of("{{ raise_exception('no') }}").syntax()->calls);
}

TEST(Dialect, TellsATemplateWithoutToolsOfThem) {
  const Dialect dialect = dialect_of(writing(""));
  EXPECT_TRUE(dialect.is_generic() && dialect.syntax()->calls);
  const std::string prompt = dialect
                                 .render(OrderedJson::parse(R"({
    "tools": [{"type": "function", "function": {"name": "add"}}],
    "messages": [
      {"role": "user", "content": "Sum?"},
      {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]},
      {"role": "tool", "content": "1"}]})"))
                                 .text();
  EXPECT_THAT(prompt,
              testing::StartsWith("<|system|>You can call these tools:\n{\"name\": \"add\"}"));
  EXPECT_THAT(prompt, HasSubstr("<|assistant|><tool_call>\n{\"name\": \"add\", \"arguments\": "
                                "{\"a\": 1}}\n</tool_call></s>"
                                "<|user|><tool_response>\n1\n</tool_response></s>"));
}

TEST(Dialect, OfRealTemplates) {
  const auto data = test::public_data();
  if (!data) GTEST_SKIP() << "PD_TEST_DATA does not name a folder of public templates";
  const std::pair<std::string, Notation> notations[] = {
      {"Qwen-Qwen2.5-7B-Instruct", Notation::kJson},
      {"Qwen-Qwen3-0.6B", Notation::kJson},
      {"meta-llama-Llama-3.2-3B-Instruct", Notation::kJson},
      {"mistralai-Mistral-Nemo-Instruct-2407", Notation::kJson},
      {"Qwen3-Coder", Notation::kTagged}};
  for (const auto& [name, notation] : notations) {
    const Dialect dialect = dialect_of(read_file(*data / "templates" / (name + ".jinja")));
    const std::optional<CallSyntax>& calls = dialect.syntax()->calls;
    EXPECT_TRUE(!dialect.is_generic() && calls && calls->notation == notation) << name;
  }
}

}  // namespace
}  // namespace pd
