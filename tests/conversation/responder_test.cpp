// How a model's tokens become a reply, for the terminal, the library and the server alike.

#include "conversation/responder.h"

#include <fstream>

#include "base/files.h"
#include "conversation/scripted_model.h"

namespace pd::test {
namespace {

using Script = std::vector<std::string>;

const Chat kQuestion = {.turns = {{"user", "Go on."}}};

Reply answer(const Script& script, const Script& stops, const Chat& chat = kQuestion,
             bool thinks = true) {
  const ScriptedModel model(script, thinks);
  Responder responder(model.options());
  return responder.reply(responder.prompt(chat), {.max_tokens = 40, .stop = stops});
}

TEST(Responder, StopStringsSpareTheThought) {
  const Reply reply =
      answer({"<think>", "\nA Task: add.\n", "</think>", "\n\nNine.", "\nTa", "sk: more"},
             {"Task:", "\n\n", "think"});
  EXPECT_EQ(reply.reasoning, "A Task: add.");
  EXPECT_EQ(reply.content, "Nine.\n");
  EXPECT_EQ(reply.text, "<think>\nA Task: add.\n</think>\n\nNine.\n");
  EXPECT_EQ(reply.end, Reply::End::kStop);
  EXPECT_EQ(reply.output_ids.size(), 6);
}

TEST(Responder, AStopOfWhiteSpaceEndsTheAnswerAtOnce) {
  Chat chat = kQuestion;
  chat.tools = {{"f", {{"function", {{"name", "f"}}}}}};
  const Reply reply = answer({"Nine.", "\n\n", "\n\n\n", "More"}, {"\n\n"}, chat);
  EXPECT_EQ(reply.content, "Nine.");
  EXPECT_EQ(reply.output_ids.size(), 2);
}

TEST(Responder, AStopMayBeOrHoldASpecialToken) {
  const Script script = {"Nine.\n", "<|im_start|>", "user", " Thanks"};
  EXPECT_EQ(answer(script, {}).text, "Nine.\nuser Thanks");
  EXPECT_EQ(answer(script, {"<|im_start|>"}).text, "Nine.\n");
  EXPECT_EQ(answer(script, {"\n<|im_start|>user"}).text, "Nine.");
  EXPECT_EQ(answer(script, {"\n<|im_start|>system"}).text, "Nine.\nuser Thanks");
  EXPECT_EQ(answer(script, {"Thanks<|im_end|>"}).text, "Nine.\nuser ");
}

TEST(Responder, StopStringsSpareAConstrainedAnswer) {
  Chat chat = kQuestion;
  chat.constraint = Grammar::json({{"type", "object"}});
  EXPECT_EQ(answer({"{\n", "\"a\": 1", "\n}"}, {"\n", "a"}, chat).content, "{\n\"a\": 1\n}");
}

TEST(Responder, AModelThatDoesNotThinkKeepsItsAnswer) {
  const Script script = {"<think>", "hello"};
  EXPECT_EQ(answer(script, {}).reasoning, "hello");
  EXPECT_EQ(answer(script, {}, kQuestion, false).content, "<think>hello");
  EXPECT_EQ(answer(script, {}, {.turns = {{"user", "Say <think>"}}}, false).content,
            "<think>hello");
  Chat told_not_to = kQuestion;
  told_not_to.variables["enable_thinking"] = false;
  EXPECT_EQ(answer(script, {}, told_not_to).content, "<think>hello");
}

TEST(Responder, ASuppressedTokenIsNeverChosen) {
  const ScriptedModel model({"Text", " and an image"});
  model.folder().write("generation_config.json",
                       fmt::format(R"({{"do_sample": false, "suppress_tokens": [{}, 9999]}})",
                                   model.id(" and an image")));
  Responder responder(model.options());
  EXPECT_EQ(responder.reply(responder.prompt(kQuestion), {}).text, "Text");
}

TEST(Responder, ItsTextFilesMayChangeOrGo) {
  const ScriptedModel model({"Still here."});
  Responder responder(model.options());
  model.folder().write("chat_template.jinja", "{{ raise_exception('changed') }}");
  std::filesystem::remove(model.folder().path() / "tokenizer.json");
  EXPECT_EQ(responder.reply(responder.prompt(kQuestion), {}).text, "Still here.");
  EXPECT_EQ(responder.trouble(), "");
}

TEST(Responder, WeightsThatAreOverwrittenOrCutGiveAnErrorAndNoToken) {
  const ScriptedModel other({"Not this."});
  const std::string bytes = read_file(other.folder().path() / "model.safetensors");
  for (const std::size_t size : {bytes.size(), std::size_t{0}}) {
    const ScriptedModel model({"One", " two"});
    Responder responder(model.options());
    std::ofstream(model.folder().path() / "model.safetensors") << bytes.substr(0, size);
    std::string shown;
    const GenerateOptions options = {.on_text = [&](std::string_view piece) { shown += piece; }};
    EXPECT_THAT(error_of([&] { responder.reply(responder.prompt(kQuestion), options); }),
                testing::HasSubstr("model.safetensors"));
    EXPECT_EQ(shown, "");
    EXPECT_THAT(responder.trouble(), testing::HasSubstr("model.safetensors"));
  }
}

}  // namespace
}  // namespace pd::test
