// When work starts and stops: queues, disconnects, shutdown and many clients at once.

#include <future>

#include "base/channel.h"
#include "server/served.h"

namespace pd::test {
namespace {

using testing::HasSubstr;

// Neither ends in any test's lifetime.
Json endless_answer(bool stream) { return {{"max_tokens", 1'000'000}, {"stream", stream}}; }
Json endless_prompt(bool stream) {
  return {{"prompt", std::string(500'000, 'x')}, {"stream", stream}};
}

std::unique_ptr<Connection> begin(const Served& served, const Json& body) {
  auto connection = std::make_unique<Connection>(served.port());
  connection->send(http_request("POST", "/v1/completions", Served::with_defaults(body).dump()));
  return connection;
}

void one_at_a_time(EngineOptions& engine, server::ServerOptions& /*options*/) {
  engine.limits = {.parallel = 1, .waiting = 1, .cache_bytes = 0};
}

TEST(Work, ADisconnectStopsItInTheQueueInPrefillAndInDecode) {
  for (const bool stream : {false, true}) {
    for (const Json& body : {endless_prompt(stream), endless_answer(stream)}) {
      const Served served(one_at_a_time);
      auto running = begin(served, body);
      served.await_metric("vllm:num_requests_running", 1);
      auto queued = begin(served, endless_answer(stream));
      served.await_metric("vllm:num_requests_waiting", 1);
      queued.reset();
      served.await_metric("vllm:num_requests_waiting", 0);
      running.reset();
      served.await_metric("vllm:num_requests_running", 0);
      served.await_metric("pd_kv_used_bytes", 0);
      served.await_metric("pd_answers_total{finish=\"cancelled\"}", 2);

      const double before = served.metric("pd_computed_tokens_total");
      EXPECT_EQ(served.complete(Json::object()).status, 200);
      EXPECT_EQ(served.metric("pd_computed_tokens_total") - before, 5 + 7);
    }
  }
}

TEST(Work, AFullQueueIsA429) {
  const Served served(one_at_a_time);
  auto running = begin(served, endless_answer(false));
  served.await_metric("vllm:num_requests_running", 1);
  const auto queued = begin(served, Json::object());
  served.await_metric("vllm:num_requests_waiting", 1);
  const Reply refused = served.complete({{"stream", true}});
  EXPECT_EQ(refused.status, 429);
  EXPECT_THAT(refused.head, HasSubstr("Retry-After"));
  running.reset();
  EXPECT_EQ(Reply(queued->receive()).status, 200);
}

TEST(Work, ChoicesThatCanNeverFitAreA400) {
  const Reply refused = Served(one_at_a_time).complete({{"n", 3}});
  EXPECT_EQ(refused.status, 400);
  EXPECT_EQ(refused.json()["error"]["param"], "n");
}

TEST(Work, AShortRequestPassesALongPromptAndManyChoices) {
  Json choices = endless_answer(false);
  choices["n"] = 64;
  for (const char* prefill : {"cpu:0", "cpu:1", "cpu:0+cpu:1"}) {
    const Served served([&](EngineOptions& engine, auto&) {
      engine.prefill = prefill;
      engine.limits.parallel = 4;
    });
    const auto long_prompt = begin(served, endless_prompt(false));
    served.await_metric("vllm:num_requests_running", 1);
    EXPECT_EQ(served.complete(Json::object()).status, 200);
    const auto many = begin(served, choices);
    served.await_metric("vllm:num_requests_running", 4);
    EXPECT_EQ(served.complete(Json::object()).status, 200);
  }
}

TEST(Work, EachRequestIsLoggedWithoutItsText) {
  Channel<std::string> lines;
  const Served served([&](auto&, server::ServerOptions& options) {
    options.log = [&](const std::string& line) { lines.push(line); };
  });
  served.get("/health");
  served.complete({{"prompt", "secret"}, {"stream", true}});
  EXPECT_THAT(lines.pop(),
              testing::MatchesRegex("POST /v1/completions 200 in [0-9]+ ms: 6 tokens in .0 "
                                    "cached., 8 out, prefill 6 on cpu in [0-9]+ ms, length"));
  served.chat({{"response_format", {{"type", "json_schema"}, {"schema", {{"$ref", "secret"}}}}}});
  EXPECT_THAT(
      lines.pop(),
      testing::MatchesRegex(
          "POST /v1/chat/completions 400 in [0-9]+ ms: refused for response_format.schema"));
  served.get("/a%0Ab");
  EXPECT_THAT(lines.pop(), testing::StartsWith(R"(GET "/a\nb" 404)"));
}

TEST(Work, ASilentPrefillSendsKeepAlives) {
  const Served served;
  EXPECT_THAT(begin(served, endless_prompt(true))->receive(": keep-alive\n\n"),
              HasSubstr("200 OK"));
}

TEST(Work, ADrainFinishesWhatIsUnderWayAndRefusesTheRest) {
  Served served(one_at_a_time);
  auto running = begin(served, endless_answer(true));
  served.await_metric("vllm:num_requests_running", 1);
  const auto queued = begin(served, {{"stream", true}});
  served.await_metric("vllm:num_requests_waiting", 1);
  served.server().drain();
  EXPECT_EQ(served.get("/health").status, 503);
  EXPECT_EQ(served.complete(Json::object()).status, 503);
  EXPECT_GE(served.server().requests_under_way(), 2);
  running.reset();
  EXPECT_EQ(Reply(queued->receive()).events().back(), "[DONE]");
}

TEST(Work, StoppingTellsAStreamThatItIsIncomplete) {
  std::optional<Served> served(std::in_place);
  const auto running = begin(*served, endless_prompt(true));
  running->receive(": keep-alive");
  served.reset();
  EXPECT_TRUE(Reply(running->receive()).events().back().contains("error"));
}

TEST(Work, ClientsTogetherGetWhatEachWouldAlone) {
  const Served served([](EngineOptions& engine, auto&) {
    engine.prefill = engine.decode = "reference";
    engine.limits.parallel = 5;
  });
  const auto ask = [&](int client) {
    Json body = {{"prompt", std::string(70, 'a') + std::to_string(client)},
                 {"temperature", 1},
                 {"seed", client},
                 {"n", 1 + client % 2},
                 {"frequency_penalty", client % 3}};
    if (client % 4 == 0) body["response_format"] = {{"type", "json_object"}};
    return served.complete(body).json().at("choices");
  };
  std::vector<std::future<Json>> together(12);
  for (int i = 0; i < together.size(); ++i) together[i] = std::async(std::launch::async, ask, i);
  for (const std::future<Json>& reply : together) reply.wait();
  for (int i = 0; i < together.size(); ++i) EXPECT_EQ(together[i].get(), ask(i));
}

}  // namespace
}  // namespace pd::test
