// --cache-dir, with real arithmetic and real processes.

#include <filesystem>

#include "cli/program.h"

namespace pd {
namespace {

class CacheDir : public Cli {
 protected:
  static std::string prompt_of(int length) {
    std::string ids = "1";
    for (int i = 1; i < length; ++i) ids += fmt::format(",{}", 3 + i * i % 53);
    return ids;
  }

  // How many tokens came from the folder. The answer must be the one that is given without it.
  int saved_tokens(Words words, const Words& flags = {}) const {
    words = Words{"run"} + words + flags +
            Words{"--ids", prompt_of(120), "--json", "--temperature", "0", "--max-tokens", "6"};
    const Done plain = spawn(words);
    const Done done = spawn(words + Words{"--cache-dir", dir.path() / "saved"});
    EXPECT_EQ(done.status, 0) << done.err;
    EXPECT_THAT(done.err, testing::Not(testing::HasSubstr("saved")));
    const Json reply = Json::parse(done.out);
    EXPECT_EQ(reply.at("output_ids"), Json::parse(plain.out).at("output_ids"));
    const Json& first = reply.at("plan").at(0);
    return first.at("device") == "cache" ? first.at("end").get<int>() : 0;
  }
};

TEST_F(CacheDir, ASecondRunGoesOnFromTheFirst) {
  for (const std::string family : {"wide", "qwen3_5", "gemma4_edge"}) {
    for (const char* device : {"cpu", "reference"}) {
      SCOPED_TRACE(family + " on " + device);
      std::filesystem::remove_all(dir.path() / "saved");
      const Words words = {test::fixture("families/" + family),
                           "--random-weights",
                           "--context",
                           "200",
                           "--device",
                           device};
      EXPECT_EQ(saved_tokens(words), 0);
      EXPECT_GE(saved_tokens(words), 120 - 16);
    }
  }
}

TEST_F(CacheDir, WeightsOfAnotherPrecisionShareNothing) {
  const Words words = {dir.path() / "model", "--random-weights", "--context", "200"};
  for (const char* type : {"f32", "q8", "q4"}) {
    EXPECT_EQ(saved_tokens(words, {"--weights", type}), 0) << type;
  }
  EXPECT_GT(saved_tokens(words, {"--weights", "q8"}), 0);
}

TEST_F(CacheDir, AFolderThatCannotBeUsedGetsOneLine) {
  const Words run = command("run") + Words{"--ids", "1,2", "--cache-dir"};
  expect_error(run + Words{dir.write("file", "")}, 1, "Not a directory");

  const std::filesystem::path open = dir.write("open/pd-engine-prompts/x", "").parent_path();
  std::filesystem::permissions(open, std::filesystem::perms::all);
  expect_error(run + Words{open.parent_path()}, 1, "open to other users");

  std::filesystem::create_directory(dir.path() / "linked");
  std::filesystem::create_directory_symlink(dir.path(), dir.path() / "linked/pd-engine-prompts");
  expect_error(run + Words{dir.path() / "linked"}, 1, "cannot keep prompts in");
}

}  // namespace
}  // namespace pd
