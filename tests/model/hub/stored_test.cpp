#include "model/hub/stored.h"

#include "model/gguf/writer.h"
#include "model/hub/download.h"
#include "model/hub/hub_fixture.h"
#include "model/hub/model_name.h"

namespace pd::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

class Stored : public HubTest {
 protected:
  Stored() {
    for (const char* name : {"tiny-Q4_0.gguf", "tiny-Q8_0.gguf"}) {
      GgufWriter file = GgufWriter::model();
      file.keys["general.name"] = text(name);
      model.files[name] = file.bytes();
    }
    model.files["copy-Q5_0.gguf"] = model.files["tiny-Q8_0.gguf"];
  }

  fs::path pull(const std::string& name) const {
    return find_model(name, ModelFiles::kAll, settings, {});
  }
  std::vector<std::string> names() const {
    std::vector<std::string> all;
    for (const StoredModel& one : stored_models(settings)) all.push_back(one.name);
    return all;
  }
  StoredModel stored(const std::string& name) const {
    for (const StoredModel& one : stored_models(settings)) {
      if (one.name == name) return one;
    }
    fail("{} is not stored", name);
  }
};

TEST_F(Stored, EachTagIsAModelWithItsOwnSize) {
  EXPECT_THAT(names(), IsEmpty());
  const fs::path folder = pull(id);
  std::uint64_t bytes = 0;
  for (const std::string& name : checked_files(folder)) bytes += model.files[name].size();
  const fs::path file = pull(id + ":q4_0");
  temp.write("hub/datasets--Acme--Text/blobs/1", "not a model");

  EXPECT_THAT(names(), ElementsAre(id, id + ":Q4_0"));
  EXPECT_EQ(stored(id).bytes, bytes);
  EXPECT_EQ(stored(id).path, folder);
  EXPECT_EQ(stored(id + ":Q4_0").bytes, model.files["tiny-Q4_0.gguf"].size());
  EXPECT_TRUE(stored(id + ":Q4_0").was_at(file) && !stored(id + ":Q4_0").was_at(folder));
}

TEST_F(Stored, RemovingOneLeavesTheOthersWhole) {
  for (const char* tag : {"", ":Q4_0", ":Q8_0", ":Q5_0"}) pull(id + tag);
  remove_stored(stored(id + ":Q8_0"), settings);  // whose blob is Q5_0's too
  remove_stored(stored(id), settings);
  EXPECT_THAT(checked_files(snapshot()), ElementsAre("copy-Q5_0.gguf", "tiny-Q4_0.gguf"));
  EXPECT_FALSE(fs::exists(blob(kWeights)));
  EXPECT_FALSE(stored(id + ":Q5_0").path.empty());

  remove_stored(stored(id + ":Q4_0"), settings);
  remove_stored(stored(id + ":Q5_0"), settings);
  EXPECT_FALSE(fs::exists(repository()));
  EXPECT_EQ(pull(id), snapshot());
}

TEST_F(Stored, RemovingSparesWhatIsNotADownload) {
  pull(id);
  const fs::path own = temp.write("mine/weights.bin", "my own");
  fs::create_symlink(own, snapshot() / "linked.bin");
  fs::create_directory_symlink(own.parent_path(), snapshot() / "linked");
  const fs::path notes = temp.write("hub/models--Acme--Tiny-Chat/notes.txt", "my notes");
  remove_stored(stored(id), settings);
  EXPECT_THAT(names(), IsEmpty());
  EXPECT_EQ(read_file(own), "my own");
  EXPECT_EQ(read_file(notes), "my notes");
}

TEST_F(Stored, APartialDownloadShowsAndIsNotRemovedWhileItRuns) {
  find(ModelFiles::kConfig);
  const std::uint64_t before = stored(id).bytes;
  write_file(partial_blob(kWeights), "12345");
  EXPECT_EQ(stored(id).bytes, before + 5);
  EXPECT_TRUE(stored(id).path.empty());
  {
    const auto held = hub::try_lock(settings.cache / ".locks" / repository().filename() / "1.lock");
    EXPECT_THAT(error_of([&] { remove_stored(stored(id), settings); }), HasSubstr("under way"));
    EXPECT_EQ(stored(id).bytes, before + 5);
  }
  remove_stored(stored(id), settings);
  EXPECT_FALSE(fs::exists(repository()));
}

TEST_F(Stored, ShortNamesAndTheCachesOwnFolderNeedNoNetwork) {
  const fs::path file = pull("hf.co/" + id + ":Q4_0");
  EXPECT_EQ(pull("tiny"), file);
  pull(id + ":Q8_0");
  EXPECT_THAT(error_of([&] { pull("tiny"); }), HasSubstr("fits several"));
  const fs::path folder = pull("https://huggingface.co/" + id);
  server.take_requests();
  EXPECT_EQ(pull("tiny-chat"), folder);
  EXPECT_EQ(pull("Tiny:q4_0"), file);
  EXPECT_EQ(pull(repository()), fs::canonical(folder));
  EXPECT_THAT(error_of([&] { pull("tin"); }), HasSubstr("cannot open the folder"));
  EXPECT_THAT(server.take_requests(), IsEmpty());
}

TEST(ModelName, AnAddressBecomesAnId) {
  const HubSettings settings = {.endpoint = "https://mirror.example"};
  for (const auto& [address, name] : std::map<std::string, std::string>{
           {"hf.co/a/b", "a/b"},
           {"hf.co/a/b:Q4_K_M", "a/b:Q4_K_M"},
           {"huggingface.co/a/b:Q8/c.gguf", "a/b:Q8/c.gguf"},
           {"https://huggingface.co/a/b/", "a/b"},
           {"https://www.huggingface.co/a/b?library=x#usage", "a/b"},
           {"https://mirror.example/a/b/tree/main", "a/b"},
           {"https://hf.co/a/b/tree/main/Q8_0/", "a/b:Q8_0"},
           {"https://hf.co/a/b/blob/main/README.md", "a/b"},
           {"https://hf.co/a/b/resolve/main/d/c.gguf?download=true", "a/b:d/c.gguf"},
           {"https://hf.co/a/b?x=1&show_file_info=c.gguf", "a/b:c.gguf"},
           {"https://hf.co.example/a/b", "https://hf.co.example/a/b"},
           {"a/b", "a/b"}}) {
    EXPECT_EQ(without_address(address, settings), name);
  }
  for (const char* address :
       {"hf.co/a", "hf.co/datasets/a/b", "hf.co/a/../b", "https://hf.co/a/b/tree/v2"}) {
    EXPECT_THROW(without_address(address, settings), Error) << address;
  }
}

TEST(ModelName, TheClosestKindOfMatchWins) {
  const std::vector<std::string> names = {"a/Qwen3", "a/Qwen3-8B", "b/Qwen3-8B:Q4", "a/Qwen3.5-2B"};
  const auto match = [&](const char* given) {
    return match_names(given, names, NameMatch::kOpening);
  };
  EXPECT_THAT(match("qwen3"), ElementsAre("a/Qwen3"));
  EXPECT_THAT(match("qwen3-8b"), ElementsAre("a/Qwen3-8B"));
  EXPECT_THAT(match("qwen3:q4"), ElementsAre("b/Qwen3-8B:Q4"));
  EXPECT_THAT(match("qwen3.5"), ElementsAre("a/Qwen3.5-2B"));
  for (const char* given : {"", "qwen", "c/Qwen3", "../a/Qwen3", "qwen3:q8"})
    EXPECT_THAT(match(given), IsEmpty()) << given;
  EXPECT_THAT(match_names("qwen3.5", names, NameMatch::kWhole), IsEmpty());
}

}  // namespace
}  // namespace pd::test
