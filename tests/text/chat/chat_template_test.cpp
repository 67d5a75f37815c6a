#include "text/chat/chat_template.h"

#include <nlohmann/json.hpp>
#include <thread>

#include "support/support.h"

namespace pd {
namespace {

using test::error_of;
using testing::AllOf;
using testing::HasSubstr;

constexpr std::string_view kHello = R"([{"role": "user", "content": "Hi"}])";
constexpr std::string_view kWithTools = R"({"messages": [{"role": "user"}], "tools": []})";

class ChatTemplateTest : public testing::Test {
 protected:
  std::string render(std::string_view conversation = kHello, bool prompt = true) const {
    const OrderedJson parsed = parse_ordered_json(conversation, "the conversation");
    return ChatTemplate::load(folder.path()).value().render(parsed, prompt).text();
  }

  test::TempDir folder;
};

TEST_F(ChatTemplateTest, NeverGuessesATemplate) {
  EXPECT_FALSE(ChatTemplate::load(folder.path()));
  folder.write("tokenizer_config.json", R"({"chat_template": null, "bos_token": "<s>"})");
  EXPECT_FALSE(ChatTemplate::load(folder.path()));
}

TEST_F(ChatTemplateTest, UsesAJinjaFileThatStandsAlone) {
  folder.write("chat_template.jinja", "\xEF\xBB\xBF{{ messages[0].content }}\r\nthere\r\n");
  EXPECT_EQ(render(), "Hi\nthere");
}

TEST_F(ChatTemplateTest, PrefersSourcesInOrder) {
  folder.write("chat_template.json", R"({"chat_template": "json"})");
  EXPECT_EQ(render(), "json");
  folder.write("tokenizer_config.json", "\xEF\xBB\xBF{\r\n\"chat_template\": \"config\"}");
  EXPECT_EQ(render(), "config");
  folder.write("chat_template.jinja", "file");
  folder.write("additional_chat_templates/tool_use.jinja", "tools");
  EXPECT_EQ(render(), "file");
  EXPECT_EQ(render(kWithTools), "tools");
  const auto replaced = ChatTemplate::load(folder.path(), folder.write("mine.txt", "mine"));
  EXPECT_EQ(replaced->render(parse_ordered_json(kWithTools, "")).text(), "mine");
}

TEST_F(ChatTemplateTest, ChoosesAmongNamedTemplates) {
  folder.write("tokenizer_config.json", R"({"chat_template": [
      {"name": "rag", "template": "{% broken"}, {"name": "default", "template": "plain"},
      {"name": "tool_use", "template": "tools"}]})");
  EXPECT_EQ(render(), "plain");
  EXPECT_EQ(render(R"({"messages": [{"role": "user"}], "tools": null})"), "plain");
  EXPECT_EQ(render(kWithTools), "tools");
  folder.write("tokenizer_config.json", R"({"chat_template": [{"name": "a", "template": ""}]})");
  EXPECT_THAT(error_of([&] { render(); }), HasSubstr("named 'default'"));
}

TEST_F(ChatTemplateTest, ReadsSpecialTokens) {
  folder.write("chat_template.jinja", "{{ bos_token, eos_token, pad_token, image_token }}");
  folder.write("tokenizer_config.json", R"({"bos_token": {"content": "<s>"}, "eos_token": "</s>",
      "pad_token": null, "extra_special_tokens": {"image_token": "<i>"}})");
  EXPECT_EQ(render(), "('<s>', '</s>', Undefined, '<i>')");
  folder.write("special_tokens_map.json", R"({"eos_token": {"content": "<end>"}})");
  EXPECT_EQ(render(), "('<s>', '<end>', Undefined, '<i>')");
  folder.write("tokenizer_config.json", R"({"eos_token": "</s>", "added_tokens_decoder": {}})");
  EXPECT_EQ(render(), "(Undefined, '</s>', Undefined, Undefined)");
}

TEST_F(ChatTemplateTest, PassesVariables) {
  folder.write("chat_template.jinja", "{{ add_generation_prompt }} {{ tools }} {{ thinking }}");
  EXPECT_EQ(render(kHello, false), "False None ");
  EXPECT_EQ(render(R"({"messages": [{"role": "user"}], "thinking": false})"), "True None False");
}

TEST_F(ChatTemplateTest, RefusesMalformedConversations) {
  folder.write("chat_template.jinja", "ok");
  const std::pair<const char*, const char*> cases[] = {
      {R"("Hi")", "array of messages"},
      {R"({"tools": []})", "array of messages"},
      {R"({"messages": 1})", "'messages' must be an array"},
      {"[]", "at least one message"},
      {R"([{"role": "user"}, "Hi"])", "messages[1] must be an object"},
      {R"([{"content": "Hi"}])", "'role'"},
      {R"({"messages": [{"role": "user"}], "tools": [1]})", "tools[0]"},
      {R"({"messages": [{"role": "user"}], "continue_final_message": true})",
       "no text to continue"}};
  for (const auto& bad : cases) {
    EXPECT_THAT(error_of([&] { render(bad.first); }), HasSubstr(bad.second));
  }
  OrderedJson conversation = parse_ordered_json(kHello, "");
  conversation[0]["content"] = "\xFF";
  EXPECT_THAT(error_of([&] { ChatTemplate::load(folder.path())->render(conversation); }),
              HasSubstr("UTF-8"));
}

TEST_F(ChatTemplateTest, ReportsARaisedExceptionOnOneLine) {
  folder.write("chat_template.jinja", R"({{ raise_exception('Take\nturns' ~ 'é' * 9999) }})");
  const std::string message = error_of([&] { render(); });
  EXPECT_THAT(message, HasSubstr("refuses this conversation: Take turns"));
  EXPECT_LT(message.size(), 500);
}

TEST_F(ChatTemplateTest, NamesTheFileAndLineOfABrokenTemplate) {
  const auto file = folder.write("chat_template.jinja", "a\n{% include 'b' %}");
  const auto names_fault = AllOf(HasSubstr("chat_template.jinja"), HasSubstr("line 2"));
  EXPECT_TRUE(ChatTemplate::load(folder.path()));
  EXPECT_THAT(error_of([&] { render(); }), names_fault);
  EXPECT_THAT(error_of([&] { ChatTemplate::load(folder.path(), file); }), names_fault);
}

TEST_F(ChatTemplateTest, RefusesUnreadableFiles) {
  EXPECT_THAT(error_of([&] { ChatTemplate::load(folder.path(), folder.path() / "absent"); }),
              HasSubstr("cannot read"));
  folder.write("tokenizer_config.json", R"({"chat_template": [7]})");
  EXPECT_THAT(error_of([&] { render(); }), HasSubstr("must be a string or a list"));
  folder.write("chat_template.jinja", "version https://git-lfs.github.com/spec/v1\n");
  EXPECT_THAT(error_of([&] { render(); }), HasSubstr("Git LFS"));
}

TEST_F(ChatTemplateTest, RendersOnManyThreadsAtOnce) {
  folder.write("chat_template.jinja",
               "{% set ns = namespace(sum=0) %}{% for n in range(2000) | select('odd') %}"
               "{% set ns.sum = ns.sum + n %}{% endfor %}{{ ns.sum }}");
  const ChatTemplate shared = ChatTemplate::load(folder.path()).value();
  const OrderedJson conversation = parse_ordered_json(kHello, "");
  std::vector<std::string> results(4);
  std::vector<std::thread> threads;
  threads.reserve(results.size());
  for (std::string& result : results) {
    threads.emplace_back([&] { result = shared.render(conversation).text(); });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_THAT(results, testing::Each("1000000"));
}

}  // namespace
}  // namespace pd
