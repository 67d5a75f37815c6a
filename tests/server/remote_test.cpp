// Two servers: one reads prompts for the other.

#include <random>
#include <thread>

#include "backends/remote/wire.h"
#include "server/relay.h"
#include "server/served.h"

namespace pd::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;
using Options = server::ServerOptions;

std::string url_of(int port) { return fmt::format("http://127.0.0.1:{}", port); }

// On `reference`, a split changes no bit.
void exact(EngineOptions& engine, Options& /*options*/) {
  engine.prefill = engine.decode = "reference";
  engine.limits.cache_bytes = 0;
}

Served::Change prefilling_on(int port, std::chrono::milliseconds timeout = 60s) {
  return [=](EngineOptions& engine, Options& options) {
    exact(engine, options);
    engine.prefill = url_of(port);
    engine.remote = {.timeout = timeout, .may_be_away = true};
  };
}

Served::Change with_peer(int port) {
  return [=](EngineOptions& engine, Options& options) {
    exact(engine, options);
    engine.peers = {url_of(port)};
  };
}

Json question(int variant = 0) {
  return {{"prompt", std::string(99, 'q') + static_cast<char>('0' + variant % 64)}};
}

Json with(Json body, const Json& params) {
  body["kv_transfer_params"] = params;
  return body;
}

// The first leg, as a router makes it.
Json handle_from(const Served& worker, const Json& body) {
  return worker.complete(with(body, {{"do_remote_decode", true}})).json().at("kv_transfer_params");
}

void expect_nothing_held(const Served& served) {
  for (const char* name : {"vllm:num_requests_running", "pd_kv_used_bytes", "pd_kv_held_bytes"}) {
    served.await_metric(name, 0);
  }
}

TEST(Remote, OnlyTheMissingKvCrosses) {
  const Served worker(exact);
  const Served decoder([&](EngineOptions& engine, Options& options) {
    prefilling_on(worker.port())(engine, options);
    engine.limits.cache_bytes.reset();
  });
  constexpr int kPositionBytes = 3 * 2 * 16 * 4;
  const Json first = decoder.complete(question()).json();
  EXPECT_EQ(first["choices"], worker.complete(question()).json()["choices"]);
  EXPECT_EQ(first["plan"][0], Json({{"device", url_of(worker.port())}, {"start", 0}, {"end", 99}}));
  EXPECT_EQ(first["timings"]["kv_bytes"], 99 * kPositionBytes);

  const Json longer = {{"prompt", std::string(120, 'q')}};
  const Json second = decoder.complete(longer).json();
  EXPECT_EQ(second["choices"], worker.complete(longer).json()["choices"]);
  EXPECT_EQ(second["timings"]["kv_bytes"], 20 * kPositionBytes);
  EXPECT_EQ(decoder.metric("pd_kv_received_bytes_total"), worker.metric("pd_kv_sent_bytes_total"));
}

TEST(Remote, AWorkerReportsItsCache) {
  const Served worker;
  const auto end_frame = [&](const std::vector<Token>& tokens) {
    const Json body = {{"protocol", remote::kProtocol}, {"tokens", tokens}};
    remote::Frame last;
    remote::FrameReader(std::vector(8, Retention::Layer{16}), remote::prompt_hash(tokens))
        .push(worker.post("/kv/pull", body).body,
              [&](remote::Frame frame) { last = std::move(frame); });
    EXPECT_EQ(last.kind, remote::FrameKind::kEnd);
    return last.text;
  };
  ASSERT_THAT(end_frame({1, 2, 3}), HasSubstr("\"cached\":0"));
  const Json report = Json::parse(end_frame({1, 2, 3, 4, 5}));
  EXPECT_EQ(report["cached"], 3);
  EXPECT_GT(report["read_ms"], 0);
}

TEST(Remote, AMismatchIsRefusedByNameAtTheStart) {
  const auto refusal = [](const Served& worker) {
    return error_of([&] { const Served decoder(prefilling_on(worker.port())); });
  };
  EXPECT_THAT(refusal(Served(exact, {{"rope_theta", 5000}})), HasSubstr("ropes.0.frequencies"));
  EXPECT_THAT(refusal(Served(exact, {{"initializer_range", 0.11}})), HasSubstr("weights"));
  EXPECT_THAT(refusal(Served(exact, {{"num_hidden_layers", 2}})),
              HasSubstr("layers is 2 there and 3 here"));
  EXPECT_THAT(refusal(Served([](auto&, Options& o) { o.api_key = "k"; })), HasSubstr("--peer-key"));
  EXPECT_THAT(refusal(Served([](auto&, Options& o) { o.prefills_for_others = false; })),
              HasSubstr("--role decode"));
  EXPECT_THAT(Served().post("/kv/pull", {{"protocol", 2}}).error(), HasSubstr("version 3, not 2"));
}

TEST(Remote, ACoarserWorkerNeedsTheFlagAndAFinerOneDoesNot) {
  const auto decoder_of = [](const Served& worker, int bits, bool allow_coarser) {
    return Served([&](EngineOptions& engine, Options& options) {
      prefilling_on(worker.port())(engine, options);
      engine.weights.bits = bits;
      engine.remote.allow_coarser = allow_coarser;
    });
  };
  const auto helps = [](const Served& decoder) {
    return decoder.complete(question()).json()["notes"].empty() &&
           decoder.metric("pd_kv_received_bytes_total") > 0;
  };
  const Served q8([](EngineOptions& engine, auto&) { engine.weights.bits = 8; });
  EXPECT_THAT(error_of([&] { decoder_of(q8, 0, false); }), HasSubstr("--allow-coarser-peer"));
  EXPECT_TRUE(helps(decoder_of(q8, 0, true)));
  EXPECT_TRUE(helps(decoder_of(q8, 8, false)));
  EXPECT_TRUE(helps(decoder_of(q8, 4, false)));
}

TEST(Remote, AWorkerMayComeGoAndChange) {
  const int port = server::Server({.port = 0}).port();
  const auto there = [port](EngineOptions& engine, Options& options) {
    exact(engine, options);
    options.port = port;
  };
  const Served decoder(prefilling_on(port));
  const Json alone = decoder.complete(question()).json();
  EXPECT_THAT(alone["notes"].dump(), HasSubstr("cannot be reached"));
  {
    const Served worker(there);
    decoder.await_metric("pd_peers_up", 1);
    const Json helped = decoder.complete(question()).json();
    EXPECT_EQ(helped["notes"], Json::array());
    EXPECT_EQ(helped["choices"], alone["choices"]);
  }
  const Served impostor(there, {{"initializer_range", 0.2}});
  const double received = decoder.metric("pd_kv_received_bytes_total");
  const Json refused = decoder.complete(question()).json();
  EXPECT_EQ(refused["notes"].size(), 1);
  EXPECT_EQ(refused["choices"], alone["choices"]);
  EXPECT_EQ(decoder.metric("pd_kv_received_bytes_total"), received);
}

TEST(Remote, AFullWorkerIsAskedAgainForTheNextPrompt) {
  const Served worker([](EngineOptions& engine, Options& options) {
    exact(engine, options);
    options.hold.bytes = 50 * 3 * 2 * 16 * 2;
  });
  const Served decoder(prefilling_on(worker.port()));
  const Json refused = decoder.complete(question()).json();
  EXPECT_THAT(refused["notes"].dump(), HasSubstr("--hold-bytes"));
  EXPECT_EQ(refused["choices"], worker.complete(question()).json()["choices"]);
  EXPECT_EQ(decoder.complete({{"prompt", std::string(40, 's')}}).json()["notes"], Json::array());
  EXPECT_GT(decoder.metric("pd_kv_received_bytes_total"), 0);
}

TEST(Remote, ACancelReachesBothMachines) {
  const Served worker([](EngineOptions& engine, auto&) { engine.limits.cache_bytes = 0; });
  const Served decoder(prefilling_on(worker.port()));
  {
    const Connection client(decoder.port());
    client.send(http_request("POST", "/v1/completions",
                             Json{{"prompt", std::string(500'000, 'x')}}.dump()));
    worker.await_metric("vllm:num_requests_running", 1);
  }
  expect_nothing_held(worker);
  expect_nothing_held(decoder);
}

// They share a page of tokens, which is not worth waiting for.
TEST(Remote, AShortPromptPassesALongOneOnItsWayToAWorker) {
  const Served worker;
  const Served decoder([&](EngineOptions& engine, Options& options) {
    prefilling_on(worker.port())(engine, options);
    engine.limits.cache_bytes.reset();
  });
  const Connection client(decoder.port());
  client.send(
      http_request("POST", "/v1/completions", Json{{"prompt", std::string(500'000, 'q')}}.dump()));
  worker.await_metric("vllm:num_requests_running", 1);
  EXPECT_EQ(decoder.complete(question()).json()["plan"][0]["device"], url_of(worker.port()));
}

TEST(Remote, SaltsKeepAWorkersCacheApartToo) {
  const Served worker;
  const Served decoder(prefilling_on(worker.port()));
  const auto computed = [&](const char* salt, bool through_router) {
    Json body = question();
    body["cache_salt"] = salt;
    const double before = worker.metric("pd_computed_tokens_total");
    EXPECT_EQ(
        decoder.complete(through_router ? with(body, handle_from(worker, body)) : body).status,
        200);
    return worker.metric("pd_computed_tokens_total") - before;
  };
  EXPECT_THAT((std::array{computed("a", false), computed("b", false), computed("a", false),
                          computed("c", true), computed("b", true), computed("", true)}),
              testing::ElementsAre(99, 99, 1, 99, 1, 99));
}

void expect_faults_to_cost_only_time(int faults, const Json& config) {
  const Served worker(exact, config);
  Relay relay(worker.port());
  const Served hasty(prefilling_on(relay.port(), 200ms), config);
  const Served patient(prefilling_on(relay.port()), config);
  ASSERT_EQ(patient.complete(question()).json()["notes"], Json::array());
  const std::size_t size = relay.response_bytes();

  std::mt19937 random(1);
  int fallbacks = 0;
  for (int i = 0; i < faults; ++i) {
    using Kind = Relay::Fault::Kind;
    const bool cancel = i % 5 == 4;
    // In the HTTP head and the start frame, in the last frames, or anywhere.
    const std::size_t at = i % 3 == 0   ? random() % 400
                           : i % 3 == 1 ? size - 6 - random() % 80
                                        : random() % (size - 6);
    const Relay::Fault fault = {cancel ? Kind::kStall : static_cast<Kind>(i % 5), at};
    SCOPED_TRACE(fmt::format("fault {}, at byte {} of {}", i, at, size));
    const Served& decoder = cancel ? patient : hasty;
    decoder.await_metric("pd_peers_up", 1);
    const int done = relay.faults_done();
    relay.plan(fault);
    if (cancel) {
      const Connection client(decoder.port());
      client.send(
          http_request("POST", "/v1/completions", Served::with_defaults(question(i)).dump()));
      for (int ms = 0; relay.faults_done() == done && ms < 5000; ++ms)
        std::this_thread::sleep_for(1ms);
    } else {
      const Json reply = decoder.complete(question(i)).json();
      ASSERT_EQ(reply["choices"], worker.complete(question(i)).json()["choices"]);
      fallbacks += static_cast<int>(reply["notes"].size());
    }
    expect_nothing_held(decoder);
    expect_nothing_held(worker);
  }
  // A few fall on bytes that do not matter, or after the end frame.
  EXPECT_GT(relay.faults_done(), 0.9 * faults);
  EXPECT_GT(fallbacks, 0.65 * faults);
}

TEST(Remote, TwoHundredFaultsCostOnlyTime) { expect_faults_to_cost_only_time(200, Json::object()); }

TEST(Remote, FaultsCostOnlyTimeWithStatesAndWindowsToo) {
  for (const char* name : kStatefulModels)
    expect_faults_to_cost_only_time(60, stateful_config(name));
}

TEST(Fleet, AHandleBringsTheCheckpointsThatTheNextTurnNeeds) {
  const auto caching = [](const Served::Change& change) {
    return [=](EngineOptions& engine, Options& options) {
      change(engine, options);
      engine.limits.cache_bytes.reset();
    };
  };
  for (const char* name : kStatefulModels) {
    const Json config = stateful_config(name);
    const Served alone(exact, config);
    const Served worker(caching(exact), config);
    const Served decoder(caching(with_peer(worker.port())), config);
    Json body = {{"messages", {{{"role", "system"}, {"content", std::string(600, 's')}}}}};
    int length = 0;
    for (const char letter : {'a', 'b', 'c'}) {
      body["messages"].push_back({{"role", "user"}, {"content", std::string(100, letter)}});
      const Json handle =
          worker.chat(with(body, {{"do_remote_decode", true}})).json().at("kv_transfer_params");
      const Json reply = decoder.chat(with(body, handle)).json();
      EXPECT_EQ(reply["choices"], alone.chat(body).json()["choices"]);
      EXPECT_EQ(reply["notes"], Json::array());
      EXPECT_GE(reply["usage"]["prompt_tokens_details"]["cached_tokens"], length - 64);
      length = reply["usage"]["prompt_tokens"];
      body["messages"].push_back({{"role", "assistant"}, {"content", "Yes."}});
    }
    EXPECT_LE(worker.metric("pd_computed_tokens_total"), length + 2 * 64);
  }
}

TEST(Fleet, AHandleIsPulledWhateverNameTheRouterHasForTheWorker) {
  const Served worker(exact);
  const Served decoder(with_peer(worker.port()));
  const Json alone = decoder.complete(question()).json();
  EXPECT_EQ(decoder.metric("pd_kv_received_bytes_total"), 0);
  const Json handle = handle_from(worker, question());
  const Json split = decoder.complete(with(question(), handle)).json();
  EXPECT_EQ(split["choices"], alone["choices"]);
  EXPECT_EQ(split["plan"][0]["device"], url_of(worker.port()));
  EXPECT_EQ(worker.metric("pd_computed_tokens_total"), 99);

  // A handle that is used up, or is another prompt's, never brings wrong KV.
  EXPECT_EQ(decoder.complete(with(question(), handle)).json()["choices"], alone["choices"]);
  const Json other = handle_from(worker, {{"prompt", std::string(100, 'z')}});
  EXPECT_EQ(decoder.complete(with(question(), other)).json()["choices"], alone["choices"]);
  expect_nothing_held(worker);
}

TEST(Fleet, AnAddressInARequestIsNeverUsed) {
  const Served worker(exact);
  const Relay stranger(worker.port());
  const Served decoder(with_peer(worker.port()));
  const Json reply = decoder
                         .complete(with(question(), {{"do_remote_prefill", true},
                                                     {"remote_request_id", "1"},
                                                     {"remote_host", "127.0.0.1"},
                                                     {"remote_port", stranger.port()}}))
                         .json();
  EXPECT_THAT(reply["notes"].dump(), HasSubstr("not among --peer"));
  EXPECT_EQ(stranger.connections(), 0);
}

TEST(Fleet, RejectedKvIsFreedAtOnceAndTheBudgetHolds) {
  constexpr int kEach = 99 * 3 * 2 * 16 * 2;
  const Served worker([](auto&, Options& options) { options.hold = {20 * kEach, 1h}; });
  const Served decoder(with_peer(worker.port()));
  std::vector<Json> handles(20);
  for (Json& handle : handles) handle = handle_from(worker, question());
  EXPECT_EQ(worker.complete(with(question(), {{"do_remote_decode", true}})).status, 429);
  for (int i = 0; i < 10; ++i)
    EXPECT_EQ(decoder.complete(with({{"n", 0}}, handles[i])).status, 400);
  worker.await_metric("pd_kv_held_bytes", 10 * kEach);
}

TEST(Fleet, KvThatNobodyPullsExpires) {
  const Served worker([](EngineOptions& engine, Options& options) {
    exact(engine, options);
    options.hold.time = 100ms;
  });
  for (int i = 0; i < 10; ++i) handle_from(worker, question(i));
  expect_nothing_held(worker);
}

}  // namespace
}  // namespace pd::test
