// Names, the choice of files, and what the hub may refuse or get wrong.

#include "model/config.h"
#include "model/hub/hub_fixture.h"

namespace pd::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::UnorderedElementsAre;

using FindModel = HubTest;

TEST_F(FindModel, ReturnsAFolderAsItIs) {
  id = temp.path();
  EXPECT_EQ(find(), temp.path());
  EXPECT_THAT(server.take_requests(), IsEmpty());
}

TEST_F(FindModel, ExplainsNamesThatAreNeitherFolderNorId) {
  const std::map<std::string, std::string> cases = {
      {temp.write("model.safetensors", "x"), "is not a GGUF file; give the folder"},
      {"models/missing.GGUF", "cannot open the file"},
      {"owner/name:", "no usable tag"},
      {temp.path() / "café", "café\": No such file"},
      {"./missing", "cannot open the folder"},
      {"../missing", "cannot open the folder"},
      {"a/b/c", "cannot open the folder"},
      {"a--b/c", "cannot open the folder"},
      {"a/b?c", "cannot open the folder"},
      {"two\nlines", "cannot open the folder"},
      {"gpt2", "such as owner/name"},
      {"", "such as owner/name"}};
  for (const auto& [name, message] : cases) {
    id = name;
    EXPECT_THAT(failure(), HasSubstr(message)) << name;
  }
  EXPECT_THAT(server.take_requests(), IsEmpty());
}

TEST_F(FindModel, FetchesOnlyWhatIsAskedFor) {
  model.files["special_tokens_map.json"] = "";
  model.files["additional_chat_templates/tool use.jinja"] = "{{ tools }}";
  std::set<std::string> expected = {"tokenizer.json", "tokenizer_config.json",
                                    "special_tokens_map.json", "chat_template.jinja",
                                    "additional_chat_templates/tool use.jinja"};
  EXPECT_EQ(checked_files(find(ModelFiles::kTokenizer)), expected);
  expected.insert({"config.json", "generation_config.json"});
  EXPECT_EQ(checked_files(find(ModelFiles::kConfig)), expected);
  expected.insert(kWeights);
  EXPECT_EQ(checked_files(find(ModelFiles::kAll)), expected);
}

TEST_F(FindModel, FetchesWhatNamesAnEmbeddingModelsPooling) {
  model.files["modules.json"] = R"([{"type": "sentence_transformers.models.Transformer"},
      {"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}])";
  model.files["1_Pooling/config.json"] = R"({"pooling_mode_lasttoken": true})";
  model.files["../1_Pooling/config.json"] = "{}";
  const std::filesystem::path folder = find();
  EXPECT_EQ(read_config(folder).pooling.value_or(Pooling()).modes,
            std::vector{Pooling::Mode::kLast});
  EXPECT_FALSE(std::filesystem::exists(folder / "../1_Pooling"));
}

TEST_F(FindModel, FetchesTheShardsThatTheIndexNames) {
  shard_the_model();
  EXPECT_THAT(checked_files(find()),
              UnorderedElementsAre("tokenizer.json", "tokenizer_config.json", "chat_template.jinja",
                                   "config.json", "generation_config.json", kIndex,
                                   "part 1.safetensors", "part 2.safetensors"));
}

TEST_F(FindModel, PrefersOneFileToShards) {
  shard_the_model();
  model.files[kWeights] = SafetensorsFile(tensors).bytes();
  EXPECT_THAT(checked_files(find()), AllOf(Contains(kWeights), Not(Contains(kIndex))));
}

TEST_F(FindModel, WorksWithAMirrorThatDoesNotRedirect) {
  model.mirror = true;
  EXPECT_THAT(checked_files(find()), Contains(kWeights));
  EXPECT_THAT(weight_ranges(), IsEmpty());
}

TEST_F(FindModel, KeepsALowerCaseIdUnderTheHubsSpelling) {
  id = "acme/tiny-chat";
  EXPECT_EQ(find(), snapshot());
  settings.offline = true;
  EXPECT_EQ(find(), snapshot());
}

TEST_F(FindModel, SendsTheTokenToTheHubAlone) {
  model.token = settings.token = "hf_secret";
  EXPECT_THAT(checked_files(find()), Contains(kWeights));
  int at_store = 0;
  for (const SeenRequest& request : server.take_requests()) {
    EXPECT_EQ(request.authorization, request.at_store ? "" : "Bearer hf_secret") << request.path;
    at_store += request.at_store;
  }
  EXPECT_EQ(at_store, 2);  // for the header, and for the file
}

TEST_F(FindModel, GoesOnWithoutAnExpiredToken) {
  model.expired_token = settings.token = "hf_old";
  model.token = "hf_new";
  EXPECT_THAT(failure(), AllOf(HasSubstr("may have expired"), Not(HasSubstr("hf_old"))));
  model.token.clear();
  warnings.clear();
  EXPECT_THAT(checked_files(find()), Contains(kWeights));
  EXPECT_THAT(warnings, testing::ElementsAre(HasSubstr("refuses your token")));
}

TEST_F(FindModel, ExplainsAGatedModel) {
  model.token = "hf_secret";
  EXPECT_THAT(failure(), AllOf(HasSubstr("is gated"), HasSubstr("HF_TOKEN")));
  settings.token = "hf_other";
  EXPECT_THAT(failure(), AllOf(HasSubstr("is gated"), Not(HasSubstr("hf_other"))));
}

TEST_F(FindModel, ExplainsAnUnknownModelAndLeavesNoTrace) {
  id = "Acme/Typo";
  EXPECT_THAT(failure(), AllOf(HasSubstr("Acme/Typo"), HasSubstr("check the spelling")));
  EXPECT_EQ(server.take_requests().size(), 1);
  EXPECT_FALSE(fs::exists(settings.cache));
}

TEST_F(FindModel, ExplainsThatThereIsNoNetwork) {
  server.stop();
  EXPECT_THAT(failure(), AllOf(HasSubstr("cannot reach " + settings.endpoint),
                               HasSubstr("check the network")));
}

TEST_F(FindModel, GivesUpOnAHubThatKeepsFailing) {
  model.status = 500;
  EXPECT_THAT(failure(), HasSubstr("(HTTP 500); try again later"));
  EXPECT_EQ(server.take_requests().size(), 8);
  model.status = 429;
  EXPECT_THAT(failure(), HasSubstr("limiting requests"));
}

TEST_F(FindModel, RefusesAnUnusableModelBeforeDownloading) {
  model.files.erase("tokenizer.json");
  EXPECT_THAT(failure(), HasSubstr("has no tokenizer.json"));
  model.files.erase(kWeights);
  EXPECT_THAT(failure(), HasSubstr("choose a safetensors or GGUF release"));
  EXPECT_FALSE(fs::exists(settings.cache));
  EXPECT_THAT(checked_files(find(ModelFiles::kConfig)), Contains("config.json"));
}

TEST_F(FindModel, ExplainsBadSettings) {
  settings.token = "two\nlines";
  EXPECT_THAT(failure(), HasSubstr("check HF_TOKEN"));
  settings.endpoint = "no scheme";
  EXPECT_THAT(failure(), HasSubstr("check HF_ENDPOINT"));
  settings.cache.clear();
  EXPECT_THAT(failure(), HasSubstr("set HF_HOME"));
}

TEST_F(FindModel, RefusesAMalformedListing) {
  const std::string sha = R"("sha": ")" + model.commit + '"';
  const std::map<std::string, std::string> cases = {
      {"<html>Log in</html>", "something other than JSON"},
      {"[]", "no valid commit"},
      {R"({"sha": "../../outside", "siblings": []})", "no valid commit"},
      {"{" + sha + R"(, "siblings": 7})", "no list of files"},
      {"{" + sha + R"(, "siblings": [7, {"rfilename": null}]})", "has no model.safetensors"}};
  for (const auto& [listing, message] : cases) {
    model.listing = listing;
    EXPECT_THAT(failure(), HasSubstr(message)) << listing;
  }
  EXPECT_TRUE(fs::is_empty(temp.path()));
}

TEST_F(FindModel, RefusesAnEtagOrSizeThatIsNone) {
  model.etag = "../../../outside";
  EXPECT_THAT(failure(), HasSubstr("no valid checksum for tokenizer.json"));
  EXPECT_TRUE(fs::is_empty(repository() / "blobs"));
  model.etag.clear();
  model.size = "-1";
  EXPECT_THAT(failure(), HasSubstr("no valid size for model.safetensors"));
  EXPECT_FALSE(fs::exists(partial_blob(kWeights)));
}

TEST_F(FindModel, IgnoresTemplatesWhoseNamesLeaveTheirFolder) {
  model.files["additional_chat_templates/../../../../../outside.jinja"] = "x";
  EXPECT_EQ(checked_files(find(ModelFiles::kTokenizer)).size(), 3);
  EXPECT_FALSE(fs::exists(temp.path() / "outside.jinja"));
}

TEST_F(FindModel, RefusesShardsThatAreNotBesideTheIndex) {
  shard_the_model();
  const auto failure_for = [&](const std::string& shard) {
    fs::remove_all(settings.cache);
    model.files[kIndex] = R"({"weight_map": {"a": ")" + shard + R"("}})";
    return failure();
  };
  const std::string absolute = temp.path() / "outside.safetensors";
  for (const std::string& shard : {std::string("../../../../outside.safetensors"), absolute}) {
    model.files[shard] = "x";
    EXPECT_THAT(failure_for(shard), HasSubstr("not a safetensors file beside it"));
  }
  EXPECT_FALSE(fs::exists(absolute));
  EXPECT_THAT(failure_for("absent.safetensors"), HasSubstr("has no absent.safetensors"));
}

TEST_F(FindModel, RefusesEndlessAndUnsafeRedirects) {
  model.redirect = "/again";
  EXPECT_THAT(failure(), HasSubstr("redirects more than 10 times"));
  model.redirect = "file:///no/such/file";
  EXPECT_THAT(failure(), HasSubstr("redirects to an unsafe address"));
}

}  // namespace
}  // namespace pd::test
