// What `run` and `chat` read, and what they answer.

#include "cli/program.h"

namespace pd {
namespace {

using testing::HasSubstr;
using testing::Not;

TEST_F(Cli, RunReportsWhatRan) {
  const Words words = {"--ids", "5,6,7", "-n", "4", "--logprobs", "2"};
  const Json result = json("run", words + split);
  EXPECT_EQ(result["prompt_ids"], Json({5, 6, 7}));
  EXPECT_EQ(result["finish_reason"], "length");
  EXPECT_EQ(result["plan"], Json::parse(R"([{"device": "cpu:0", "start": 0, "end": 2},
                                           {"device": "cpu:1", "start": 2, "end": 3}])"));
  EXPECT_EQ(result["decode_device"], "cpu:1");
  EXPECT_EQ(result["timings"]["kv_bytes"], 2 * 2 * 2 * 160 * 2);  // tokens, layers, K and V, width
  EXPECT_EQ(result["top_logprobs"][3][0]["id"], result["output_ids"][3]);

  const Json unsplit = json("run", words + Words{"--device", "cpu"});
  EXPECT_EQ(unsplit["output_ids"], result["output_ids"]);
  EXPECT_EQ(unsplit["plan"], Json::parse(R"([{"device": "cpu", "start": 0, "end": 3}])"));
  EXPECT_EQ(unsplit["timings"]["kv_bytes"], 0);
}

TEST_F(Cli, StreamedTextIsTheJsonTextAndSeedsRepeat) {
  const Words words = {"hi", "--raw", "-n", "60", "--temperature", "1", "--seed", "9"};
  const Done streamed = spawn(command("run") + words + split);
  EXPECT_EQ(streamed.out, json("run", words + split)["text"].get<std::string>() + "\n");
  EXPECT_THAT(streamed.err, HasSubstr("60 tokens on cpu:1"));
}

TEST_F(Cli, StopStringsAndEveryEosEndTheAnswer) {
  const Words words = {"hi", "--raw", "-n", "60", "--temperature", "1", "--seed", "9"};
  const Json whole = json("run", words);
  const std::string text = whole["text"];
  const auto letter =
      std::find_if(text.begin() + 10, text.end(), [](char c) { return c >= 'A' && c <= 'z'; });
  const Json stopped =
      json("run", words + Words{"--stop", "never", "--stop", std::string(1, *letter)});
  EXPECT_EQ(stopped["text"], text.substr(0, text.find(*letter)));
  EXPECT_EQ(stopped["finish_reason"], "stop");

  dir.write("model/generation_config.json",
            Json{{"do_sample", false}, {"eos_token_id", {999, whole["output_ids"][0]}}}.dump());
  const Json ended = json("run", words);
  EXPECT_EQ(ended["text"], "");
  EXPECT_EQ(ended["finish_reason"], "stop");
  EXPECT_EQ(json("run", words + Words{"--ignore-eos"})["text"], text);
}

TEST_F(Cli, SamplingDefaultsComeFromTheModel) {
  const Words words = {"hi", "--raw", "-n", "9", "--seed", "1"};
  const Json asked = json("run", words + Words{"--temperature", "3", "--top-k", "20"});
  dir.write("model/generation_config.json",
            R"({"do_sample": true, "temperature": 3, "top_k": 20})");
  EXPECT_EQ(json("run", words)["output_ids"], asked["output_ids"]);
}

TEST_F(Cli, PromptFilesAreReadHoweverTheyWereSaved) {
  const Words words = {"--raw", "-n", "1"};
  const std::string saved = "\xEF\xBB\xBFx\r\ny";
  const Json expected = {'x', '\n', 'y'};
  EXPECT_EQ(json("run", words + Words{"--file", dir.write("my é.txt", saved)})["prompt_ids"],
            expected);
  EXPECT_EQ(json("run", words + Words{"--file", "-"}, saved)["prompt_ids"], expected);
  EXPECT_EQ(json("run", words, saved)["prompt_ids"], expected);
  EXPECT_EQ(json("tokenize", {"--file", "-"}, saved)["text"], saved);
}

TEST_F(Cli, RunJoinsItsInputItsFilesAndTheQuestion) {
  const std::string a = dir.write("a", "A\r\n");
  const std::string b = dir.write("b", std::string("\xFF\xFE"
                                                   "B\0",
                                                   4));
  const auto prompt = [&](const Words& words, const std::string& input) {
    return text_of(json("run", words + Words{"-n", "1"}, input)["prompt_ids"]);
  };
  EXPECT_EQ(prompt({"--raw", "Q"}, "in"), "in\n\nQ");
  EXPECT_EQ(prompt({"--raw", "Q"}, "in\n"), "in\n\nQ");
  EXPECT_EQ(prompt({"--raw", "Q"}, ""), "Q");
  EXPECT_EQ(prompt({"--raw", "--file", a, "Q"}, ""), "A\n\nQ");
  EXPECT_EQ(prompt({"--raw", "--file", a}, "in"), "in\n\nA\n");
  EXPECT_EQ(prompt({"--raw", "Q", "--file", a, "--file", b}, "in"), "in\n\nA\n\nB\n\nQ");
  EXPECT_EQ(prompt({"--raw", "Q", "--file", b, "--file", "-", "--file", "-"}, "in"),
            "B\n\nin\n\nQ");
  EXPECT_EQ(prompt({"--raw", "Q", "--file", "/dev/stdin"}, "in"), "in\n\nQ");
  EXPECT_EQ(prompt({"Q", "--chat-template", chat_template()}, "in"), "u:in\n\nQ;a:");

  const Words run = command("run") + Words{"--raw"};
  expect_error(run + Words{"Q"}, 1, "standard input is not valid UTF-8", "caf\xE9");
  expect_error(run + Words{"caf\xE9"}, 1, "the prompt is not valid UTF-8", "in");
  expect_error(run + Words{"Q", "--file", dir.write("c", "caf\xE9")}, 1, "c is not valid UTF-8");
  expect_error(run + Words{"--ids", "1,2"}, 2, "--ids cannot be joined", "in");
}

TEST_F(Cli, AnEmptyFileIsAWarningBesideAQuestionAndAnErrorAlone) {
  const Words run = command("run") + Words{"--chat-template", chat_template(), "-n", "1"};
  for (const char* bytes : {"", "\xEF\xBB\xBF", " \r\n"}) {
    const Words words = run + Words{"--file", dir.write("notes", bytes)};
    expect_error(words, 1, "notes is empty");
    const Done done = spawn(words + Words{"Q", "--json"});
    EXPECT_THAT(done.err, HasSubstr("notes is empty"));
    EXPECT_EQ(text_of(Json::parse(done.out)["prompt_ids"]), "u:Q;a:");
  }
}

TEST_F(Cli, OtherCommandsSayThatTheyLeftTheirInputUnread) {
  const std::string file = dir.write("text", std::string(50, 'x'));
  for (const Words& words :
       {command("tokenize") + Words{"hi"}, command("verify"),
        command("tokenize") + Words{"--file", file}, command("verify") + Words{"hi", "--raw"},
        command("perplexity") + Words{"--file", file, "--context", "41"}}) {
    const Done done = spawn(words, "in");
    EXPECT_EQ(done.status, 0) << done.err;
    EXPECT_THAT(done.err, HasSubstr("standard input was not read")) << words[0];
    EXPECT_THAT(spawn(words).err, Not(HasSubstr("standard input"))) << words[0];
  }
  EXPECT_EQ(spawn(command("tokenize"), "in").err, "");
  EXPECT_EQ(json("verify", {"Q", "--raw", "--file", "-"}, "in")["prompt_tokens"], 5);
  expect_error(command("tokenize") + Words{"--file", file, "--file", file}, 2, "--file");
  expect_error(command("tokenize") + Words{"hi", "--file", file}, 2, "excludes");
}

TEST_F(Cli, ChatKeepsKvBetweenTurns) {
  const Words words = {"--chat-template", chat_template(), "--system", "S", "-n", "1"};
  const Json turns =
      json("chat", words + split, "one\\\nline\r\n\ntwo\n/reset\nx\n/exit\nunread\n")["turns"];
  ASSERT_EQ(turns.size(), 3);
  const std::string first = "s:S;u:one\nline;a:";
  EXPECT_EQ(turns[0]["prompt_ids"], Json(std::vector(first.begin(), first.end())));
  EXPECT_EQ(turns[1]["plan"][0], Json({{"device", "cache"}, {"start", 0}, {"end", first.size()}}));
  EXPECT_EQ(turns[2]["prompt_ids"].size(), std::string("s:S;u:x;a:").size());
}

TEST_F(Cli, TokenizeRendersAConversation) {
  const Words words = {"--chat", "--chat-template", chat_template(),
                       R"([{"role": "user", "content": "é"}])"};
  EXPECT_EQ(json("tokenize", words)["text"], "u:é;a:");
}

TEST_F(Cli, APipedChatHasCommandsButNamesNoFile) {
  const Words words = {"--chat-template", chat_template(), "-n", "1"};
  const Json turns =
      json("chat", words, "/help\none\n/clear\n/system S\n/odd\n/bye\nunread\n")["turns"];
  ASSERT_EQ(turns.size(), 2);
  EXPECT_EQ(text_of(turns[1]["prompt_ids"]), "s:S;u:/odd;a:");
  expect_error(command("chat") + words, 1, "only at a terminal", "/save x\n");
}

}  // namespace
}  // namespace pd
