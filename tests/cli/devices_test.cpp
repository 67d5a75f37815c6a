// Splits, and the commands that measure and check devices.

#include <sstream>

#include "cli/program.h"

namespace pd {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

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

TEST_F(Cli, AModelIsSpreadOverTheDevicesThatAreNamed) {
  const Words run = {"--ids", "5,6,7,5,6,7,5,6", "-n", "12"};
  const Words spread = {"--device", "cpu:0,cpu:1"};
  const Json answer = json("run", run + spread);
  EXPECT_EQ(answer["output_ids"], json("run", run + Words{"--device", "cpu"})["output_ids"]);
  EXPECT_EQ(answer["decode_device"], "cpu:0,cpu:1");
  EXPECT_EQ(answer["timings"]["kv_bytes"], 0);
  EXPECT_THAT(spawn(command("run") + run + spread).err,
              testing::ContainsRegex("cpu:0 holds layers 0 to .*; cpu:1 holds layers"));
  EXPECT_GT(json("run", run + Words{"--prefill", "cpu,reference"})["timings"]["kv_bytes"], 0);

  const Json placement = json("plan", spread)["placement"];
  ASSERT_EQ(placement.size(), 2);
  EXPECT_GT(placement[1]["bytes"], placement[1]["weight_bytes"]);
  expect_error(command("plan") + spread + Words{"-c", "1000000000"}, 1, "does not fit cpu:0,cpu:1");
  for (const char* name : {"cpu,", "cpu,auto", "cpu,ane-sim"})
    expect_error(command("run") + run + Words{"--device", name}, 2, "cannot hold a part");
  expect_error(command("run") + run + Words{"--device", "cuda,cpu"}, 1, "cuda is not available");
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

}  // namespace
}  // namespace pd
