// The remote runner, against a worker that does as each test says.

#include <condition_variable>
#include <future>
#include <nlohmann/json.hpp>
#include <set>

#include "backends/remote/identity.h"
#include "backends/remote/remote.h"
#include "backends/remote/wire.h"
#include "server/api_error.h"
#include "support/models.h"
#include "support/support.h"

namespace pd::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

// A pull is known by its last token. Its KV comes once that token has been let go; 429 and 503 are
// refused as a full worker would.
class RemoteSteps : public testing::Test {
 protected:
  void submit(SeqId seq, Token token, const std::string& salt = "") {
    if (opened_.insert(seq).second) runner->open(seq, {});
    const Item item = {
        .seq = seq, .start = runner->length(seq), .tokens = {token}, .cache_salt = salt};
    runner->submit({{0, model_->spec.layer_count()}, {item}});
  }

  void let_go(Token token) {
    const std::lock_guard lock(mutex_);
    free_.insert(token);
    changed_.notify_all();
  }

  std::map<Token, Json> bodies() {
    const std::lock_guard lock(mutex_);
    return bodies_;
  }

  static void eventually(const std::function<bool()>& holds) {
    for (const auto deadline = Clock::now() + 1min; !holds(); std::this_thread::sleep_for(1ms)) {
      if (Clock::now() > deadline) fail("it did not come about within a minute");
    }
  }

  // The token of the step that is collected, which the worker reports as its time.
  Token collect() {
    const ItemResult result = runner->collect().at(0);
    if (!result.ok()) fail("{}", result.error);
    return static_cast<Token>(result.remote.value().read_ms);
  }

 private:
  server::HttpResponse pull(const server::HttpRequest& request) {
    const Json body = Json::parse(request.read_body());
    const std::vector<Token> tokens = body.at("tokens");
    const Token token = tokens.empty() ? 0 : tokens.back();
    if (token == 429) return server::error_response({429, "no room", "", "queue_full"});
    if (token == 503) return server::error_response({503, "no room", "", "too_many_connections"});
    return {.stream = [=, this, left = request.client_left](const server::HttpWrite& write) {
      const std::uint64_t prompt = remote::prompt_hash(tokens);
      write(remote::text_frame(remote::FrameKind::kWait, "", prompt));
      write(remote::text_frame(remote::FrameKind::kStart, greeting_, prompt));
      if (!tokens.empty()) {
        std::unique_lock lock(mutex_);
        bodies_[token] = body;
        while (!changed_.wait_for(lock, 20ms, [&] { return free_.contains(token); })) {
          if (left()) return;
        }
      }
      const Range wanted = {body.at("from"), static_cast<int>(tokens.size())};
      for (int layer = 0; layer < model_->spec.layer_count() && !wanted.empty(); ++layer) {
        const KvSlab slab =
            KvSlab::allocate(layer, wanted, DType::kF16, model_->spec.kv_width(layer));
        std::fill_n(slab.data.get(), 2 * wanted.size() * slab.row_bytes(), std::byte());
        remote::write_kv_frames(slab, wanted, false, prompt, write);
      }
      write(remote::text_frame(remote::FrameKind::kEnd,
                               Json{{"cached", 0}, {"read_ms", token}}.dump(), prompt));
    }};
  }

  std::shared_ptr<const Model> model_ = family_model("llama2");
  std::string greeting_ =
      Json{{"engine_id", "a"}, {"context", 100}, {"model", remote::describe_model(*model_)}}.dump();
  std::set<SeqId> opened_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::set<Token> free_;
  std::map<Token, Json> bodies_;
  server::HttpServer http_{"127.0.0.1", 0, 100,
                           [this](const auto& request) { return pull(request); }};

 protected:
  std::shared_ptr<remote::Peer> peer = std::make_shared<remote::Peer>(
      fmt::format("http://127.0.0.1:{}", http_.port()), PeerOptions{.timeout = 1min});
  std::unique_ptr<Runner> runner = make_remote_backend(peer)->load(model_, {});
};

TEST_F(RemoteSteps, SixtyFourRunAtOnceAndEndInAnyOrder) {
  ASSERT_EQ(runner->capacity().steps, 64);
  for (Token token = 1; token <= 64; ++token) submit(token, token);
  eventually([&] { return runner->finished() || bodies().size() == 64; });
  for (Token token = 64; token >= 1; --token) {
    ASSERT_FALSE(runner->finished());
    let_go(token);
    eventually([&] { return runner->finished(); });
    EXPECT_EQ(runner->overtaken(), token - 1);
    EXPECT_EQ(collect(), token);
  }
}

TEST_F(RemoteSteps, AStepNeverOvertakesOneOfItsOwnSequence) {
  submit(1, 10);
  submit(1, 11);
  runner->submit({{0, family_model("llama2")->spec.layer_count()}, {{.seq = 1}}});  // fails at once
  submit(2, 20);
  let_go(11);
  let_go(20);
  eventually([&] { return runner->finished(); });
  EXPECT_EQ(runner->overtaken(), 3);
  EXPECT_EQ(collect(), 20);
  EXPECT_FALSE(runner->finished());
  EXPECT_FALSE(bodies().contains(11));

  let_go(10);
  for (const Token token : {10, 11}) {
    eventually([&] { return runner->finished(); });
    EXPECT_EQ(runner->overtaken(), 0);
    EXPECT_EQ(collect(), token);
  }
  EXPECT_FALSE(runner->collect().at(0).ok());
}

TEST_F(RemoteSteps, CollectAloneGivesTheOldest) {
  for (const Token token : {1, 2, 3}) submit(token, token);
  let_go(3);
  eventually([&] { return runner->finished(); });
  EXPECT_EQ(collect(), 3);
  runner->close(2);  // which ends its step
  let_go(1);
  EXPECT_EQ(collect(), 1);
  EXPECT_THAT(runner->collect().at(0).error, HasSubstr("closed"));
}

TEST_F(RemoteSteps, AFullWorkerCostsOnlyTheStepThatItRefused) {
  submit(1, 1);
  for (const Token status : {429, 503}) {
    submit(status, status);
    eventually([&] { return runner->finished(); });
    EXPECT_EQ(runner->overtaken(), 1);
    EXPECT_EQ(runner->collect().at(0).error, fmt::format("it answered {} \"no room\"", status));
    EXPECT_EQ(peer->status().trouble, "");
  }
  let_go(1);
  EXPECT_EQ(collect(), 1);
}

TEST_F(RemoteSteps, ASaltIsSentAsItIsAndOnlyIfThereIsOne) {
  const std::string salt = std::string("\"é\\\n\0", 6) + std::string(1018, 's');
  submit(1, 1);
  submit(2, 2, salt);
  for (const Token token : {1, 2}) {
    let_go(token);
    EXPECT_EQ(collect(), token);
  }
  EXPECT_FALSE(bodies().at(1).contains("cache_salt"));
  EXPECT_EQ(bodies().at(2).at("cache_salt"), salt);
}

}  // namespace
}  // namespace pd::test
