#include "model/hub/hub_fixture.h"

namespace pd::test {
namespace {

class Settings : public testing::Test {
 protected:
  Settings() {
    for (const char* name :
         {"CURL_CA_BUNDLE", "HF_ENDPOINT", "HF_HOME", "HF_HUB_CACHE", "HF_HUB_DOWNLOAD_TIMEOUT",
          "HF_HUB_OFFLINE", "HF_TOKEN", "HF_TOKEN_PATH", "SSL_CERT_FILE", "XDG_CACHE_HOME"}) {
      variables.set(name, std::nullopt);
    }
    variables.set("HOME", home.path());
  }

  HubSettings with(const std::string& name, const std::string& value) {
    variables.set(name, value);
    return HubSettings::from_environment();
  }

  TempDir home;
  ScopedEnvironment variables;
};

TEST_F(Settings, Defaults) {
  const HubSettings settings = HubSettings::from_environment();
  EXPECT_EQ(settings.endpoint, "https://huggingface.co");
  EXPECT_EQ(settings.cache, home.path() / ".cache/huggingface/hub");
  EXPECT_EQ(settings.token, "");
  EXPECT_FALSE(settings.offline);
}

TEST_F(Settings, TheMoreParticularFolderWins) {
  EXPECT_EQ(with("XDG_CACHE_HOME", "/caches").cache, "/caches/huggingface/hub");
  EXPECT_EQ(with("HF_HOME", "~/hf").cache, home.path() / "hf/hub");
  EXPECT_EQ(with("HF_HUB_CACHE", "/models").cache, "/models");
}

TEST_F(Settings, NoHomeMeansNoCache) { EXPECT_EQ(with("HOME", "").cache, ""); }

TEST_F(Settings, TheTokenComesFromTheVariableOrElseTheFile) {
  home.write(".cache/huggingface/token", "hf_file\r\n");
  EXPECT_EQ(with("HF_TOKEN", "").token, "hf_file");
  EXPECT_EQ(with("HF_TOKEN_PATH", home.write("other", "hf_other")).token, "hf_other");
  EXPECT_EQ(with("HF_TOKEN", " hf_variable\n").token, "hf_variable");
}

TEST_F(Settings, Offline) {
  for (const char* on : {"1", "true", "YES", "On"}) EXPECT_TRUE(with("HF_HUB_OFFLINE", on).offline);
  for (const char* off : {"0", "false", ""}) EXPECT_FALSE(with("HF_HUB_OFFLINE", off).offline);
}

TEST_F(Settings, Network) {
  EXPECT_EQ(with("HF_ENDPOINT", "http://127.0.0.1:1/hub/").endpoint, "http://127.0.0.1:1/hub");
  EXPECT_EQ(with("HF_HUB_DOWNLOAD_TIMEOUT", "90").stall_timeout, std::chrono::seconds(90));
  EXPECT_EQ(with("CURL_CA_BUNDLE", "/curl.pem").ca_bundle, "/curl.pem");
  EXPECT_EQ(with("SSL_CERT_FILE", "/ssl.pem").ca_bundle, "/ssl.pem");
}

}  // namespace
}  // namespace pd::test
