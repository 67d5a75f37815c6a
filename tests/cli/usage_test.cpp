// Help, and what the program says of bad input.

#include "cli/program.h"

namespace pd {
namespace {

using testing::HasSubstr;

TEST_F(Cli, VersionAndEveryHelp) {
  EXPECT_THAT(spawn({"--version"}).out,
              testing::AllOf(HasSubstr("commit "), HasSubstr("back ends: cpu")));
  for (const char* name : {"--help", "run", "chat", "serve", "tokenize", "bench", "plan", "verify",
                           "perplexity", "export", "doctor", "devices", "pull", "list", "rm"}) {
    EXPECT_THAT(spawn({name, "--help"}).out, HasSubstr("Example: pd-engine ")) << name;
  }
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
