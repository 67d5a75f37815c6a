// The program itself, through its arguments, output and exit status.

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>

#include "base/error.h"
#include "base/files.h"
#include "base/json.h"
#include "support/support.h"

namespace pd {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using Words = std::vector<std::string>;

Words operator+(Words a, const Words& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

std::string text_of(const std::vector<int>& ids) { return {ids.begin(), ids.end()}; }

class Cli : public testing::Test {
 protected:
  struct Done {
    int status = -1;
    std::string out;
    std::string err;
  };

  // 256 tokens, so that each is a byte.
  Cli() {
    dir.write("model/config.json", read_file(test::fixture("families/wide/config.json")));
    dir.write("model/generation_config.json", R"({"do_sample": false})");
  }

  Done spawn(Words words, const std::string& input = "") const {
    const std::array files = {dir.write("in", input), dir.write("out", ""), dir.write("err", "")};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    for (int fd = 0; fd < 3; ++fd)
      posix_spawn_file_actions_addopen(&actions, fd, files[fd].c_str(), O_RDWR, 0);
    words.insert(words.begin(), PD_ENGINE);
    Words variables = environment + Words{"HF_HUB_OFFLINE=1",
                                          "CUDA_VISIBLE_DEVICES=", "HOME=" + dir.path().string()};
    const auto pointers = [](Words& strings) {
      std::vector<char*> all(strings.size() + 1);
      std::ranges::transform(strings, all.begin(), [](std::string& text) { return text.data(); });
      return all;
    };
    const std::vector<char*> argv = pointers(words);
    const std::vector<char*> env = pointers(variables);
    pid_t child = 0;
    int status = -1;
    if (posix_spawn(&child, argv[0], &actions, nullptr, argv.data(), env.data()) == 0)
      waitpid(child, &status, 0);
    posix_spawn_file_actions_destroy(&actions);
    return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read_file(files[1]), read_file(files[2])};
  }

  Words command(const std::string& name) const {
    return {name, dir.path() / "model", "--random-weights"};
  }

  Json json(const std::string& name, const Words& words, const std::string& input = "") const {
    const Done done = spawn(command(name) + words + Words{"--json"}, input);
    EXPECT_EQ(done.status, 0) << done.err;
    return Json::parse(done.out);
  }

  void expect_error(const Words& words, int status, const std::string& cause,
                    const std::string& input = "") const {
    const Done done = spawn(words, input);
    EXPECT_EQ(done.status, status) << done.err;
    EXPECT_EQ(done.out, "");
    EXPECT_THAT(done.err, HasSubstr(cause));
    EXPECT_EQ(std::ranges::count(done.err, '\n'), 1) << done.err;
  }

  std::string chat_template() const {
    return dir.write("t.jinja",
                     "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:");
  }

  const Words split = {"--prefill", "cpu:0", "--decode", "cpu:1"};
  test::TempDir dir;
  Words environment;
};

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

TEST_F(Cli, ASplitSaysOnceWhetherItHelped) {
  const auto split_lines = [&](const Words& words, const std::string& input = "") {
    std::istringstream err(spawn(words + Words{"-n", "4", "--threads", "2"}, input).err);
    Words lines;
    for (std::string line; std::getline(err, line);) {
      if (line.starts_with("split ")) lines.push_back(line);
    }
    return lines;
  };
  const auto compares = testing::MatchesRegex(
      "split    .*gain.*: without it, about [0-9.]+ ms to the first token and [0-9.]+ tok/s "
      "\\(estimated\\)");
  const Words run = command("run") + Words{std::string(100, 'x'), "--raw"};
  EXPECT_THAT(split_lines(run + split), ElementsAre(compares));
  EXPECT_THAT(split_lines(run + Words{"--prefill", "cpu:0+cpu:1", "--decode", "cpu:1", "--json"}),
              ElementsAre(compares));
  // The decoder keeps its threads, so only the first token differs.
  EXPECT_THAT(split_lines(run + Words{"--prefill", "reference", "--decode", "cpu"}),
              ElementsAre(testing::EndsWith("ms to the first token (estimated)")));
  EXPECT_THAT(
      split_lines(command("run") + split + Words{"--ids", "5"}),
      ElementsAre(testing::EndsWith("cpu:0 not used: too little of the prompt was left to read")));
  EXPECT_THAT(split_lines(command("chat") + split + Words{"--chat-template", chat_template()},
                          "one\ntwo\n"),
              ElementsAre(compares));
  EXPECT_THAT(split_lines(run + Words{"--device", "cpu:1"}), testing::IsEmpty());
}

TEST_F(Cli, PlanComparesWithAllTheThreads) {
  const Words words = {"-p", "200", "--threads", "2"};
  const Json named = json("plan", words + split);
  const Json plain = json("plan", words);
  EXPECT_EQ(named["devices"][0]["threads"], 1);
  EXPECT_EQ(named["no_flags"], plain["no_flags"]);
  EXPECT_EQ(named["no_flags"]["prefill"], plain["chosen"]);
  for (const char* key : {"ttft_ms", "total_ms", "decode_threads"}) {
    EXPECT_EQ(named["options"][0][key], plain["options"][0][key]) << key;
  }
  EXPECT_THAT(spawn(command("plan") + words + split).out, HasSubstr("no flags (decode on "));
  EXPECT_THAT(spawn(command("plan") + words + Words{"--device", "reference"}).out,
              HasSubstr("no flags (decode on "));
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

TEST_F(Cli, BenchVerifyAndDevices) {
  const Json rows =
      json("bench", split + Words{"-p", "9,70", "-n", "12", "--batch", "2", "--cached", "4",
                                  "--repeat", "1", "--weights", "f16"})["results"];
  ASSERT_EQ(rows.size(), 2);
  EXPECT_EQ(rows[1]["weights"], "f16");
  EXPECT_NEAR(rows[1]["prefill_tok_s"].get<double>() * rows[1]["ttft_ms"].get<double>(), 2 * 70e3,
              1);
  EXPECT_GT(rows[1]["decode_tok_s"], 0);

  const Json verdict = json("verify", split);
  EXPECT_EQ(verdict["passed"], true);
  EXPECT_GT(verdict["layers"][1]["k_error"], 0);

  const Json devices = Json::parse(spawn({"devices", "--json"}).out)["devices"];
  EXPECT_EQ(devices[0]["name"], "cuda");
  EXPECT_EQ(devices[0]["available"], false);
  EXPECT_EQ(devices.back()["available"], true);
}

TEST_F(Cli, SimulatorPrefillsUpToItsContextAndSaysWhatItIs) {
  const Words words = {std::string(100, 'x'),
                       "--raw",
                       "-n",
                       "1",
                       "--prefill",
                       "ane-sim",
                       "--decode",
                       "cpu",
                       "--chunk",
                       "32",
                       "--ane-context",
                       "64"};
  EXPECT_THAT(
      spawn(command("run") + words).err,
      testing::AllOf(HasSubstr("writing Core ML packages"), HasSubstr("2 calls to the simulator")));
  EXPECT_EQ(json("run", words)["plan"],
            Json::parse(R"([{"device": "ane-sim", "start": 0, "end": 64},
                                                       {"device": "cpu", "start": 64, "end": 100}])"));
  expect_error(command("run") + Words{"hi", "--device", "ane-sim"}, 2, "only reads prompts");
}

TEST_F(Cli, VerifyNamesThePrefillDeviceThatItsPromptOutgrows) {
  const Done done = spawn(command("verify") + Words{std::string(100, 'x'), "--prefill", "ane-sim",
                                                    "--chunk", "32", "--ane-context", "64"});
  EXPECT_EQ(done.status, 1);
  EXPECT_THAT(done.err, testing::AllOf(HasSubstr("100 tokens and ane-sim can be checked on 65"),
                                       HasSubstr("--ane-context")));
}

TEST_F(Cli, AnOverflowInPrefillIsRecomputedAndReported) {
  Json config = read_json_object(dir.path() / "model/config.json");
  config["initializer_range"] = 8;
  dir.write("model/config.json", config.dump());
  const Json result =
      json("run", {"hello", "--raw", "-n", "1", "--prefill", "ane-sim", "--decode", "cpu"});
  EXPECT_EQ(result["plan"], Json::parse(R"([{"device": "cpu", "start": 0, "end": 5}])"));
  EXPECT_THAT(result["notes"][0].get<std::string>(), HasSubstr("overflow"));
  const Done done = spawn(command("run") + Words{"hello", "--raw", "-n", "1", "--prefill",
                                                 "ane-sim", "--decode", "cpu"});
  EXPECT_THAT(done.err,
              testing::AllOf(HasSubstr("ane-sim not used: it failed"), Not(HasSubstr("landed"))));
}

TEST_F(Cli, TwoDevicesShareAPromptAndTheTraceShowsEach) {
  const std::filesystem::path trace = dir.path() / "trace é.json";
  const Words shared = {"--prefill", "cpu:0+cpu:1", "--decode", "cpu:1"};
  const Json result =
      json("run", shared + Words{std::string(300, 'x'), "--raw", "-n", "3", "--trace", trace});
  EXPECT_EQ(result["plan"][0]["device"], "cpu:0");
  EXPECT_EQ(result["plan"][1]["device"], "cpu:1");
  EXPECT_GT(result["timings"]["predicted_ms"], 0);
  Words lanes;
  const Json written = read_json_object(trace);
  for (const Json& event : written["traceEvents"]) {
    if (event["ph"] == "M") lanes.push_back(event["args"]["name"]);
    EXPECT_GE(event.value("dur", 0.0), 0);
  }
  EXPECT_THAT(lanes, testing::UnorderedElementsAre("cpu:0", "cpu:1", "transfer to cpu:1"));
  EXPECT_EQ(json("verify", shared)["passed"], true);
}

TEST_F(Cli, PlanListsItsOptionsAndKeepsItsMeasurements) {
  const Words words = {"--decode", "reference", "-p", "200", "--cached", "10"};
  const Json plan = json("plan", words);
  ASSERT_GE(plan["options"].size(), 3);
  EXPECT_EQ(plan["options"][0]["prefill"], "reference");
  EXPECT_EQ(plan["options"][1]["plan"][0], Json({{"device", "cache"}, {"start", 0}, {"end", 10}}));
  EXPECT_EQ(json("plan", words), plan);
  EXPECT_NE(json("plan", words + Words{"--remeasure"}), plan);
  EXPECT_THAT(spawn(command("plan") + words).out, HasSubstr("is chosen: "));

  environment = {"PD_COREML_STAND_IN=" PD_STAND_IN};
  const Json devices = json("plan", {"-p", "200"})["devices"];
  for (const Json& device : devices) EXPECT_THAT(device["name"], testing::AnyOf("cpu", "mlx"));
}

TEST_F(Cli, VersionAndEveryHelp) {
  EXPECT_THAT(spawn({"--version"}).out,
              testing::AllOf(HasSubstr("commit "), HasSubstr("back ends: cpu")));
  for (const char* name : {"--help", "run", "chat", "serve", "tokenize", "bench", "plan", "verify",
                           "perplexity", "export", "doctor", "devices"}) {
    EXPECT_THAT(spawn({name, "--help"}).out, HasSubstr("Example: pd-engine ")) << name;
  }
}

TEST_F(Cli, ExportWritesPackages) {
  const Json result = json(
      "export", {"--out", dir.path() / "out é", "--layers-per-package", "1", "--weights", "q8"});
  ASSERT_EQ(result["packages"].size(), 2);
  EXPECT_TRUE(std::filesystem::exists(result["packages"][1].get<std::string>() + "/Manifest.json"));
  EXPECT_EQ(read_json_object(dir.path() / "out é/export.json")["weights"], "q8");
}

TEST_F(Cli, DoctorComparesPrefillAndKnowsAStandIn) {
  environment = {"PD_COREML_STAND_IN=" PD_STAND_IN};
  const Json report = json("doctor", {"--decode", "cpu", "--prefill", "ane", "--context", "512",
                                      "--ane-context", "512", "--chunk", "32"});
  EXPECT_EQ(report["weights"], "f16");
  EXPECT_GT(report["placement"][0]["neural_engine"], 0.9);
  EXPECT_EQ(report["pairs"][0]["verify"]["passed"], true);
  const Json& rows = report["comparison"]["rows"];
  ASSERT_EQ(rows.size(), 3);  // 512 would fit, but a stand-in is spared it
  EXPECT_EQ(report["placement"][1]["flags"], "--attention head");
  EXPECT_EQ(rows[1]["joules"]["neural_engine"], 0.5);
  EXPECT_EQ(rows[1]["calls"], 2);
  EXPECT_EQ(rows[1]["padded_tokens"], 1);
  EXPECT_EQ(rows[1]["plan"][0], Json({{"device", "ane"}, {"start", 0}, {"end", 63}}));
  EXPECT_THAT(report["comparison"]["verdict"].get<std::string>(), HasSubstr("say nothing"));
}

TEST_F(Cli, DoctorCatchesAFailedCompileAndKeepsCoreMlOutOfItsJson) {
  const Words words = {"--decode", "cpu", "--prefill", "ane", "--ane-context", "128", "--json"};
  environment = {"PD_COREML_STAND_IN=" PD_STAND_IN, "PD_STAND_IN_FAULT=load:chatter"};
  const Done chatty = spawn(command("doctor") + words);
  EXPECT_TRUE(Json::accept(chatty.out));
  EXPECT_THAT(chatty.err, HasSubstr("has something to say"));
  environment.back() = "PD_STAND_IN_FAULT=load:uncompiled";
  const Done failed = spawn(command("doctor") + words + Words{"--chunk", "32"});
  EXPECT_EQ(failed.status, 1);
  EXPECT_THAT(failed.out, HasSubstr("the Neural Engine's compiler refused"));
}

TEST_F(Cli, DoctorLeavesOutCoreMlForAFamilyThatItLacks) {
  dir.write("model/config.json", read_file(test::fixture("families/qwen3_moe/config.json")));
  const Json report = json("doctor", {"--decode", "cpu"});
  EXPECT_THAT(report["not_tried"].get<std::string>(), HasSubstr("it lacks"));
  EXPECT_EQ(report["pairs"][0]["verify"]["passed"], true);
  EXPECT_FALSE(report.contains("comparison"));
}

TEST_F(Cli, PerplexityScoresTheSecondHalfOfEachFullWindow) {
  std::string text;
  for (int i = 0; text.size() < 100; ++i) text += std::to_string(i * i);
  const Words words = {"--file", "-", "--context", "41"};
  const Json alone = json("perplexity", words + Words{"--device", "reference"}, text);
  EXPECT_EQ(alone["tokens"], 2 * 20);
  const double expected = alone["perplexity"];
  EXPECT_NEAR(json("perplexity", words + split, text)["perplexity"], expected, expected / 100);

  const Words scoring = command("perplexity") + Words{"--file", dir.write("text", text)};
  expect_error(scoring, 1, "tokens and one window needs 512");
  expect_error(scoring + Words{"--context", "2"}, 2, "none to score");
  expect_error(command("perplexity"), 2, "--file is required");
}

TEST_F(Cli, DoctorWithoutAModelStillDescribesTheMachine) {
  const Done done = spawn({"doctor"});
  EXPECT_EQ(done.status, 0);
  EXPECT_THAT(done.out, testing::AllOf(HasSubstr("ane-sim"), HasSubstr("for want of a model")));
}

TEST_F(Cli, ListShowsAndRmDeletesDownloadsAndExports) {
  const std::string cache = ".cache/huggingface/hub/";
  const std::string commit(40, 'a');
  for (const std::string name : {"Tiny-Chat", "Tiny-Code"}) {
    const std::string folder = fmt::format("{}models--Acme--{}/", cache, name);
    dir.write(folder + "refs/main", commit);
    dir.write(folder + "pd-engine/" + commit + ".json", R"({"files": {"config.json": {}}})");
    dir.write(folder + "snapshots/" + commit + "/config.json",
              read_file(dir.path() / "model/config.json"));
  }
  for (const std::string& model : Words{"Acme/Tiny-Chat", dir.path() / "model"}) {
    const Done done = spawn({"run", model, "--random-weights", "--ids", "1,2,3", "-n", "1",
                             "--prefill", "ane-sim", "--chunk", model[0] == 'A' ? "16" : "32"});
    ASSERT_EQ(done.status, 0) << done.err;
  }
  const auto list = [&] { return Json::parse(spawn({"list", "--json"}).out)["models"]; };
  const Json before = list();
  ASSERT_EQ(before.size(), 3);
  EXPECT_EQ(before[0]["name"], "Acme/Tiny-Chat");
  EXPECT_GT(before[0]["export_bytes"], 10'000);
  EXPECT_EQ(before[0]["bytes"],
            before[0]["export_bytes"].get<int>() + before[1]["bytes"].get<int>());
  EXPECT_THAT(before[2]["note"], HasSubstr(dir.path() / "model"));

  expect_error({"rm", "tiny", "--yes"}, 1, "has not been downloaded");
  expect_error({"rm", "Tiny-Code", "Acme/Tiny-Cat", "--yes"}, 1, "did you mean Acme/Tiny-Chat?");
  expect_error({"rm", dir.path() / "model", "--yes"}, 1, "is a path");
  for (const char* answer : {"", "\n", "no\n"})
    EXPECT_EQ(spawn({"rm", "tiny-chat"}, answer).status, 1);
  EXPECT_EQ(list(), before);
  EXPECT_EQ(spawn({"rm", "tiny-chat"}, "y\n").status, 0);
  EXPECT_EQ(list(), Json({before[1], before[2]}));
  EXPECT_EQ(spawn({"rm", before[2]["name"], "--yes"}).status, 0);
  EXPECT_EQ(list(), Json::array({before[1]}));
  EXPECT_TRUE(std::filesystem::exists(dir.path() / "model/config.json"));
  expect_error({"serve", "--port", "0"}, 1, "no model has been downloaded");
}

TEST_F(Cli, APipedChatHasCommandsButNamesNoFile) {
  const Words words = {"--chat-template", chat_template(), "-n", "1"};
  const Json turns =
      json("chat", words, "/help\none\n/clear\n/system S\n/odd\n/bye\nunread\n")["turns"];
  ASSERT_EQ(turns.size(), 2);
  EXPECT_EQ(text_of(turns[1]["prompt_ids"]), "s:S;u:/odd;a:");
  expect_error(command("chat") + words, 1, "only at a terminal", "/save x\n");
}

TEST_F(Cli, ASlipGetsASuggestion) {
  expect_error({"rnu", "model"}, 2, "did you mean run?");
  expect_error(command("run") + Words{"--temprature", "0"}, 2, "did you mean --temperature?");
  expect_error(command("serve") + Words{"--prot=1"}, 2, "did you mean --port?");
  expect_error(command("run") + Words{"two", "words"}, 2, "in quotes");
  expect_error({"xyzzy"}, 2, "see `pd-engine --help`");
  expect_error({"serve", "a/b", "c/d", "--role", "prefill"}, 2, "one model");
  EXPECT_THAT(spawn({"help", "run"}).out, HasSubstr("--max-tokens"));
}

TEST_F(Cli, BadInputGetsOneLine) {
  const Words run = command("run") + Words{"--raw"};
  expect_error({}, 2, "name a command");
  expect_error({"run"}, 2, "model is required");
  expect_error(run, 2, "no prompt");
  expect_error(run + Words{"hi", "--bogus"}, 2, "--bogus");
  expect_error(run + Words{"hi", "--device", "tpu"}, 2, "not a device");
  expect_error(run + Words{"hi", "--device", "cpu:x"}, 2, "not a device");
  expect_error(run + Words{"hi", "--prefill", "cpu+cpu:0"}, 2, "one device twice");
  expect_error(run + Words{"hi", "--prefill", "cpu+auto"}, 2, "name two devices");
  expect_error(run + Words{"hi", "--device", "cpu:0+cpu:1"}, 2, "only reads prompts");
  expect_error(run + Words{"hi", "--trace", dir.path() / "no/trace"}, 1, "cannot write the trace");
  expect_error(run + Words{"hi", "--top-p", "2"}, 2, "top-p");
  expect_error(run + Words{"hi", "-n", "0"}, 2, "max-tokens");
  expect_error(run + Words{"hi", "--weights", "f8"}, 2, "f8");
  expect_error(run + Words{"hi", "--decode", "cuda"}, 1, "cuda is not available");
  expect_error(run + Words{"--ids", "1,256"}, 1, "256 is outside");
  expect_error(run + Words{"--file", "no\nsuch"}, 1, "No such file");
  expect_error(run + Words{"caf\xE9"}, 1, "UTF-8");
  expect_error(run + Words{std::string(200, 'x'), "--context", "128"}, 1,
               "200 tokens and the context holds 128");
  expect_error(run + Words{"hi", "--context", "1024", "--ids", "1"}, 2, "excludes");
  expect_error(command("chat"), 1, "no chat template");
  expect_error({"run", dir.path() / "model", "hi"}, 1, "no model.safetensors");
  expect_error({"run", dir.path(), "hi"}, 1, "no config.json");
  expect_error({"run", "nobody/nothing", "hi"}, 1, "HF_HUB_OFFLINE");
}

}  // namespace
}  // namespace pd
