// The commands that manage downloads.

#include "cli/program.h"

namespace pd {
namespace {

using testing::HasSubstr;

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

}  // namespace
}  // namespace pd
