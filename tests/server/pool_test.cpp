// A server of several models.

#include <future>

#include "base/files.h"
#include "server/served.h"

namespace pd::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

// Each model takes some 50 MiB of a budget, nearly all of it room to work in.
class Pool : public testing::Test {
 protected:
  static Json config(const std::string& name) {
    return {{"max_position_embeddings", 512}, {"intermediate_size", 64 + 32 * (name[0] - 'a')}};
  }

  void serve(int models_that_fit) {
    std::vector<server::ModelOffer> offers;
    for (const std::string name : {"a", "b", "c"})
      offers.push_back(
          {name, models.try_emplace(name, config(name)).first->second.options().model});
    server.serve({[offers] { return offers; }, models.at("a").options(),
                  std::size_t{10 + 52U * models_that_fit} << 20});
  }

  Reply post(const char* path, const Json& body) const {
    return exchange(server.port(), http_request("POST", path, Served::with_defaults(body).dump()));
  }
  Reply ask(const Json& name) const { return post("/v1/completions", {{"model", name}}); }
  Reply get(const char* path) const { return exchange(server.port(), http_request("GET", path)); }

  std::string loaded() const {
    std::string names;
    const Json list = get("/v1/models").json();
    for (const Json& model : list["data"]) {
      if (model["loaded"] == true) names += model["id"].get<std::string>();
    }
    return names;
  }

  std::map<std::string, ByteModel> models;
  server::Server server{{.port = 0}};
};

TEST_F(Pool, TheModelUsedLongestAgoLeavesFirst) {
  serve(2);
  EXPECT_EQ(get("/health").status, 200);
  EXPECT_THAT(get("/metrics").body, Not(HasSubstr("nan")));
  std::vector<std::string> seen = {loaded()};
  for (const char* name : {"a", "b", "a", "c", "b"}) {
    EXPECT_EQ(ask(name).json()["model"], name);
    seen.push_back(loaded());
  }
  EXPECT_THAT(seen, ElementsAre("", "a", "ab", "ab", "ac", "bc"));
  EXPECT_EQ(get("/v1/models/c").json()["max_model_len"], 512);
}

TEST_F(Pool, TwentyClientsShareRoomForOneModel) {
  serve(1);
  std::map<std::string, std::string> right;
  for (const std::string name : {"a", "b"})
    right[name] = Served([](auto&, auto&) {}, config(name))
                      .complete(Json::object())
                      .json()["choices"][0]["text"];
  ASSERT_NE(right["a"], right["b"]);

  std::vector<std::future<void>> clients(20);
  for (std::size_t client = 0; client < clients.size(); ++client) {
    clients[client] = std::async(std::launch::async, [&, client] {
      for (std::size_t turn = 0; turn < 4; ++turn) {
        const std::string name = (client + turn) % 2 == 0 ? "a" : "b";
        const Reply reply = post("/v1/completions", {{"model", name}, {"stream", true}});
        EXPECT_EQ(joined(reply.events(), "/choices/0/text"), right.at(name));
        EXPECT_LE(loaded().size(), 1);
      }
    });
  }
  for (std::future<void>& client : clients) client.get();
}

TEST_F(Pool, AModelThatIsNeverIdleStillMakesWay) {
  serve(1);
  std::atomic<bool> done = false;
  std::vector<std::future<void>> clients(4);
  for (std::future<void>& client : clients) {
    client = std::async(std::launch::async, [&] {
      while (!done)
        EXPECT_EQ(post("/v1/completions", {{"model", "a"}, {"max_tokens", 200}}).status, 200);
    });
  }
  while (loaded() != "a") continue;
  EXPECT_EQ(ask("b").status, 200);
  done = true;
}

TEST_F(Pool, ARequestCanNameOnlyWhatIsOffered) {
  serve(1);
  const ByteModel other;
  for (const std::string& name : {other.options().model, models.at("a").options().model,
                                  std::string("Acme/Tiny"), std::string("../a")}) {
    const Reply reply = ask(name);
    EXPECT_EQ(reply.status, 404) << name;
    EXPECT_EQ(reply.error(), "model must name one of these: a, b, c");
  }
  EXPECT_EQ(ask(nullptr).status, 400);
  EXPECT_EQ(ask(5).status, 400);
  EXPECT_EQ(loaded(), "");
  EXPECT_EQ(post("/kv/pull", Json::object()).status, 403);
  EXPECT_EQ(post("/tokenize", {{"model", "B"}}).status, 200);
  EXPECT_EQ(loaded(), "b");
}

TEST_F(Pool, AModelThatCannotLoadLeavesTheOthersAlone) {
  serve(1);
  ask("a");
  const std::filesystem::path folder = models.at("b").options().model;
  Json huge = read_json_object(folder / "config.json");
  huge["vocab_size"] = 100'000;
  write_file(folder / "config.json", "{");
  const Reply damaged = ask("b");
  EXPECT_EQ(damaged.status, 500);
  EXPECT_THAT(damaged.error(), Not(HasSubstr(folder.string())));
  write_file(folder / "config.json", huge.dump());
  EXPECT_THAT(ask("b").error(), HasSubstr("the budget is 62.0 MiB"));
  EXPECT_EQ(loaded(), "a");
}

}  // namespace
}  // namespace pd::test
