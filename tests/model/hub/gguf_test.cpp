#include "model/gguf/writer.h"
#include "model/hub/hub_fixture.h"

namespace pd::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::IsEmpty;

class FindGguf : public HubTest {
 protected:
  static constexpr const char* kFirst = "Q8_0/tiny.Q8_0-00001-of-00002.gguf";
  static constexpr const char* kSecond = "Q8_0/tiny.Q8_0-00002-of-00002.gguf";

  FindGguf() {
    model.files.clear();
    for (const char* name :
         {"README.md", "mmproj-F16.gguf", "tiny-BF16.gguf", "tiny-f16.gguf", "tiny-Q4_0.gguf",
          "tiny-Q4_0_4_4.gguf", "tiny-Q4_K_M.gguf", "tiny-Q4_K_M-00001-of-00001.gguf"}) {
      GgufWriter file = GgufWriter::model();
      file.keys["general.name"] = text(name);
      model.files[name] = file.bytes();
    }
    const std::array parts = split_in_two(GgufWriter::model());
    model.files[kFirst] = parts[0];
    model.files[kSecond] = parts[1];
  }

  fs::path find_tag(const std::string& tag, ModelFiles files = ModelFiles::kAll) {
    id = model.id + ":" + tag;
    return find(files);
  }
  std::string tag_failure(const std::string& tag) {
    return error_of([&] { find_tag(tag); });
  }
};

TEST_F(FindGguf, TakesALocalFileByItsNameOrItsContent) {
  for (const fs::path& file : {temp.write("a:b.GGUF", ""), temp.write("sha256-1f", "GGUF\3")}) {
    id = file;
    EXPECT_EQ(find(), file);
  }
  id = temp.path();
  EXPECT_THAT(failure(), EndsWith("such as " + (temp.path() / "a:b.GGUF").string()));
  temp.write("config.json", "{}");
  EXPECT_THAT(failure(), HasSubstr("name the file itself"));
  temp.write(kWeights, "");
  EXPECT_EQ(find(), temp.path());
}

TEST_F(FindGguf, FetchesJustTheTaggedFile) {
  const fs::path found = find_tag("q4_k_m");
  EXPECT_EQ(found, snapshot() / "tiny-Q4_K_M.gguf");
  EXPECT_THAT(checked_files(snapshot()), ElementsAre("tiny-Q4_K_M.gguf"));
  EXPECT_EQ(find_tag("F16").filename(), "tiny-f16.gguf");
  EXPECT_EQ(find_tag("Q4_0").filename(), "tiny-Q4_0.gguf");
  EXPECT_EQ(find_tag("tiny-bf16.gguf").filename(), "tiny-BF16.gguf");
}

TEST_F(FindGguf, FetchesEveryPartUnlessOnlyTheTokenizerIsWanted) {
  EXPECT_EQ(find_tag("Q8_0", ModelFiles::kTokenizer), snapshot() / kFirst);
  EXPECT_THAT(checked_files(snapshot()), ElementsAre(kFirst));
  EXPECT_EQ(find_tag("Q8_0"), snapshot() / kFirst);
  EXPECT_THAT(checked_files(snapshot()), ElementsAre(kFirst, kSecond));
}

TEST_F(FindGguf, ListsTheChoices) {
  const std::string all = "one of Q8_0, BF16, Q4_0, Q4_0_4_4, Q4_K_M, f16";
  EXPECT_THAT(failure(), EndsWith("choose one as Acme/Tiny-Chat:TAG, where TAG is " + all));
  EXPECT_THAT(tag_failure("Q4_K"), EndsWith("no GGUF file for the tag \"Q4_K\"; choose " + all));
  model.files["big-Q4_0.gguf"] = "";
  EXPECT_THAT(tag_failure("Q4_0"), EndsWith("choose one of big-Q4_0, tiny-Q4_0"));
  model.files.erase(kSecond);
  EXPECT_THAT(tag_failure("Q8_0"), HasSubstr(std::string("has no ") + kSecond));
  model.files = {{"../up-Q4_0.gguf", ""}, {"/root-Q4_0.gguf", ""}};
  EXPECT_THAT(tag_failure("Q4_0"), HasSubstr("has no GGUF files"));
  EXPECT_FALSE(fs::exists(settings.cache));
}

TEST_F(FindGguf, NeedsNoNetworkOnceCached) {
  const fs::path found = find_tag("Q8_0");
  server.take_requests();
  EXPECT_EQ(find_tag("q8_0"), found);
  settings.offline = true;
  EXPECT_THAT(tag_failure("Q4_0"), HasSubstr("Acme/Tiny-Chat:Q4_0 is not in the cache"));
  fs::remove_all(repository() / "pd-engine");  // as hf_hub_download leaves it
  EXPECT_EQ(find_tag("Q8_0"), found);
  fs::remove(blob(kSecond));
  EXPECT_THAT(tag_failure("Q8_0"), HasSubstr("is not in the cache"));
  EXPECT_THAT(server.take_requests(), IsEmpty());
}

TEST_F(FindGguf, FindsATagThatMainHasLeftBehind) {
  const fs::path old = find_tag("Q8_0");
  model.commit = std::string(40, 'b');
  find_tag("Q4_0");
  server.take_requests();
  settings.offline = true;
  EXPECT_EQ(find_tag("Q8_0"), old);
  settings.offline = false;
  model.status = 503;
  EXPECT_EQ(find_tag("Q8_0"), old);
  model.status = 0;
  EXPECT_EQ(find_tag("Q8_0"), snapshot() / kFirst);
  EXPECT_THAT(weight_ranges(), IsEmpty());
}

TEST_F(FindGguf, FindsASnapshotOfNoBranchButNotOfAnother) {
  const fs::path found = find_tag("Q4_0");
  settings.offline = true;
  fs::rename(repository() / "refs" / "main", repository() / "refs" / "trial");
  EXPECT_THAT(tag_failure("Q4_0"), HasSubstr("is not in the cache"));
  fs::remove(repository() / "refs" / "trial");
  EXPECT_EQ(find_tag("Q4_0"), found);
}

TEST_F(FindGguf, FetchesATruncatedPartAgain) {
  find_tag("Q8_0");
  for (const char* name : {kFirst, kSecond}) {
    for (const std::size_t size : {std::size_t{2}, std::size_t{50}, model.files[name].size() - 1}) {
      fs::resize_file(blob(name), size);
      server.take_requests();
      find_tag("Q8_0");
      EXPECT_THAT(checked_files(snapshot()), ElementsAre(kFirst, kSecond));
      EXPECT_THAT(weight_ranges(), ElementsAre(""));
    }
  }
}

}  // namespace
}  // namespace pd::test
