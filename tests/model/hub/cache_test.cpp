// The cache's layout, and what counts as cached.

#include "model/hub/hub_fixture.h"

namespace pd::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;

class HubCache : public HubTest {
 protected:
  // Leaves the model as a Python tool that notes no list of files would.
  void cache_without_listing() {
    find();
    fs::remove_all(repository() / "pd-engine");
    server.take_requests();
  }
};

TEST_F(HubCache, HasTheStandardLayout) {
  EXPECT_EQ(find(), snapshot());
  EXPECT_EQ(read_file(repository() / "refs" / "main"), model.commit);
  // `echo hello world | git hash-object --stdin`
  EXPECT_EQ(fs::read_symlink(snapshot() / "tokenizer_config.json"),
            "../../blobs/3b18e512dba79e4c8300dd08aeb37f8e728b8dad");
  EXPECT_EQ(fs::read_symlink(snapshot() / kWeights), "../../blobs/" + server.etag_of(kWeights));
}

TEST_F(HubCache, AWholeModelNeedsNoRequest) {
  shard_the_model();
  find();
  server.take_requests();
  for (const ModelFiles files : {ModelFiles::kTokenizer, ModelFiles::kConfig, ModelFiles::kAll}) {
    EXPECT_EQ(find(files, [](auto...) { ADD_FAILURE() << "progress was reported"; }), snapshot());
  }
  EXPECT_THAT(server.take_requests(), IsEmpty());
}

TEST_F(HubCache, OfflineSaysWhatIsMissing) {
  settings.offline = true;
  EXPECT_THAT(failure(), AllOf(HasSubstr("is not in the cache"), HasSubstr("HF_HUB_OFFLINE")));
  EXPECT_THAT(server.take_requests(), IsEmpty());
  settings.offline = false;
  find(ModelFiles::kTokenizer);
  settings.offline = true;
  EXPECT_EQ(find(ModelFiles::kTokenizer), snapshot());
  EXPECT_THAT(failure(), HasSubstr("(config.json is missing)"));
}

TEST_F(HubCache, NoticesAndRestoresAnyDeletedBlob) {
  shard_the_model();
  const std::set<std::string> names = checked_files(find());
  for (const std::string& name : names) {
    fs::remove(blob(name));
    settings.offline = true;
    EXPECT_THAT(failure(), HasSubstr("(" + name + " is missing)"));
    settings.offline = false;
    EXPECT_EQ(checked_files(find()), names);
  }
}

TEST_F(HubCache, FetchesATruncatedFileAgain) {
  shard_the_model();
  const std::set<std::string> names = checked_files(find());
  for (const std::string name : {"config.json", "tokenizer.json", kIndex, "part 2.safetensors"}) {
    for (const std::size_t size : {std::size_t{0}, std::size_t{10}, model.files[name].size() - 1}) {
      fs::resize_file(blob(name), size);
      settings.offline = true;
      EXPECT_THAT(failure(), HasSubstr("(" + name + " is truncated)"));
      settings.offline = false;
      EXPECT_EQ(checked_files(find()), names);
      EXPECT_THAT(warnings, testing::ElementsAre(HasSubstr("is being fetched again")));
      warnings.clear();
    }
  }
}

TEST_F(HubCache, KeepsWhatItsUserHasEdited) {
  find();
  const std::string whole = config_with(R"("a": 1)");
  write_file(blob("config.json"), whole);
  server.take_requests();
  EXPECT_EQ(read_file(find() / "config.json"), whole);
  EXPECT_THAT(server.take_requests(), IsEmpty());

  const std::string unfinished = R"({"rope_scaling": {"type": "yarn"})";
  for (const fs::path& edited : {blob("config.json"), snapshot() / "config.json"}) {
    write_file(edited, unfinished);
    EXPECT_THAT(failure(), HasSubstr("has been changed since it was downloaded"));
    EXPECT_EQ(read_file(edited), unfinished);
    fs::remove(edited);
    EXPECT_THAT(checked_files(find()), Contains("config.json"));
  }
}

TEST_F(HubCache, ReusesBlobsInANewCommit) {
  find();
  fs::remove(repository() / "refs" / "main");
  model.commit = std::string(40, 'b');
  model.files["config.json"] = config_with(R"("use_cache": true)");
  server.take_requests();
  EXPECT_EQ(find(), snapshot());
  EXPECT_THAT(checked_files(snapshot()), Contains(kWeights));
  EXPECT_THAT(weight_ranges(), IsEmpty());
}

TEST_F(HubCache, KeepsTheOldCommitUntilTheNewOneIsWhole) {
  const fs::path old = find(ModelFiles::kTokenizer);
  model.commit = std::string(40, 'b');
  model.faults[kWeights].assign(8, Fault::kUnavailable);
  EXPECT_THAT(failure(), HasSubstr("HTTP 503"));
  EXPECT_EQ(find(ModelFiles::kTokenizer), old);
  EXPECT_EQ(find(), snapshot());
  EXPECT_EQ(find(ModelFiles::kTokenizer), snapshot());
}

TEST_F(HubCache, MendsDamagedNotes) {
  find();
  write_file(repository() / "refs" / "main", "../..");
  write_file(repository() / "pd-engine" / (model.commit + ".json"), "{");
  EXPECT_EQ(find(), snapshot());
  server.take_requests();
  EXPECT_EQ(find(), snapshot());
  EXPECT_THAT(server.take_requests(), IsEmpty());
}

TEST_F(HubCache, WithoutAListingAsksTheHubOnce) {
  cache_without_listing();
  fs::remove(snapshot() / "chat_template.jinja");
  EXPECT_THAT(checked_files(find()), Contains("chat_template.jinja"));
  EXPECT_THAT(weight_ranges(), IsEmpty());
  find();
  EXPECT_THAT(server.take_requests(), IsEmpty());
}

TEST_F(HubCache, WithoutAListingOrANetworkNeedsTheRequiredFiles) {
  shard_the_model();
  cache_without_listing();
  server.stop();
  EXPECT_EQ(find(), snapshot());
  settings.offline = true;
  EXPECT_EQ(find(), snapshot());
  fs::remove(snapshot() / "part 2.safetensors");
  EXPECT_THAT(failure(), HasSubstr("(part 2.safetensors is missing)"));
}

TEST_F(HubCache, ReadsThePythonToolsListing) {
  cache_without_listing();
  fs::create_directory(repository() / "trees");
  write_file(repository() / "trees" / (model.commit + ".json"),
             R"({"files": {"tokenizer.json": {}, "chat_template.jinja": {}}})");
  EXPECT_EQ(find(ModelFiles::kTokenizer), snapshot());
  EXPECT_THAT(server.take_requests(), IsEmpty());
  fs::remove(snapshot() / "chat_template.jinja");
  settings.offline = true;
  EXPECT_THAT(failure(ModelFiles::kTokenizer), HasSubstr("(chat_template.jinja is missing)"));
}

}  // namespace
}  // namespace pd::test
