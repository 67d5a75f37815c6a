// Connections: their places, slow clients, and the end.

#include "server/http.h"

#include <poll.h>
#include <sys/resource.h>

#include <atomic>
#include <future>
#include <list>
#include <thread>

#include "base/system.h"
#include "server/api_error.h"
#include "server/client.h"
#include "support/support.h"

namespace pd::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

// Longer than a test waits, so that no timeout can do the work that a test is about.
constexpr server::HttpTimeouts kPatient = {1h, 1h, 1h};

class Http : public testing::Test {
 protected:
  void TearDown() override { stop(); }

  void start(int max_connections, const server::HttpTimeouts& timeouts = kPatient) {
    const auto handler = [this](const server::HttpRequest& request) {
      try {
        return respond(request);
      } catch (const server::ApiError& error) {
        return server::error_response(error);
      }
    };
    port = http_.emplace("127.0.0.1", 0, max_connections, handler, timeouts).port();
  }

  void stop() {
    released = true;
    http_.reset();
  }

  // Leaves the connection open.
  static std::string get(std::string_view path) {
    return fmt::format("GET {} HTTP/1.1\r\n\r\n", path);
  }
  static std::string post_head(std::string_view path, std::size_t length) {
    return fmt::format("POST {} HTTP/1.1\r\nContent-Length: {}\r\n\r\n", path, length);
  }
  int status_of(std::string_view path) const {
    return test::exchange(port, http_request("GET", path)).status;
  }

  Connection& connect(std::string_view bytes = {}) {
    clients.emplace_back(port).send(bytes);
    return clients.back();
  }

  static bool has_news(const Connection& client, std::chrono::milliseconds patience) {
    pollfd news = {client.socket(), POLLIN};
    return ::poll(&news, 1, static_cast<int>(patience.count())) > 0;
  }

  void await_requests(int count) const {
    for (const auto deadline = Clock::now() + 1min; begun_ < count;
         std::this_thread::sleep_for(1ms))
      ASSERT_LT(Clock::now(), deadline);
  }

  int port = 0;
  std::list<Connection> clients;
  std::atomic<bool> released = false;

 private:
  server::HttpResponse respond(const server::HttpRequest& request) {
    ++begun_;
    while (request.path == "/hold" && !released) std::this_thread::sleep_for(1ms);
    if (request.path == "/refuse") throw server::ApiError(401, "no");
    if (request.path == "/stream") {
      return {.stream = [this](const server::HttpWrite& write) {
        const std::string piece(1 << 20, '.');
        while (write(piece) && !released) continue;
        for (int i = 0; i < 16; ++i) write(piece);  // more than the sockets hold
        write("last words");
      }};
    }
    const std::string body = request.read_body();
    return {.body = fmt::format("{} {} of {};", request.path, body.size(), request.body_bytes)};
  }

  std::atomic<int> begun_ = 0;
  std::optional<server::HttpServer> http_;
};

TEST_F(Http, OneConnectionCarriesRequestsHoweverTheyAreCut) {
  start(4);
  Connection& client = connect(get("/a") + post_head("/b", 2) + "12\r\nPOST /c HTTP/1.1\r\n\r\nGE");
  client.receive("/c 0 of 0;");
  for (const char byte : get("/d").substr(2)) client.send({&byte, 1});
  EXPECT_THAT(client.receive("/d 0 of 0;"), testing::ContainsRegex("/a 0 of 0;.*/b 2 of 2;"));
}

TEST_F(Http, ABodysSizeIsKnownBeforeItIsRead) {
  start(4);
  connect(post_head("/a", 100000) + std::string(100000, 'x')).receive("100000 of 100000;");
  for (const std::string length : {"", "Content-Length: 0\r\n"}) {
    connect("POST /a HTTP/1.1\r\nTransfer-Encoding: chunked\r\n" + length +
            "\r\n1\r\nx\r\n0\r\n\r\n")
        .receive(fmt::format("1 of {};", server::kMaxBodyBytes));
  }
  EXPECT_EQ(test::exchange(port, post_head("/a", server::kMaxBodyBytes + 1)).status, 413);
}

TEST_F(Http, ARefusalReachesAClientThatIsStillSending) {
  start(1);
  const Reply reply =
      test::exchange(port, post_head("/refuse", 9 << 20) + std::string(8 << 20, 'x'));
  EXPECT_EQ(reply.error(), "no");
  EXPECT_EQ(test::exchange(port, "hello\n").status, 400);
  EXPECT_EQ(test::exchange(port, "GET / HTTP/1.1\r\n" + std::string(1 << 20, 'x')).status, 431);
}

TEST_F(Http, TheLongestIdleConnectionMakesRoom) {
  start(3);
  Connection& first = connect(get("/a"));
  first.receive(";");
  Connection& second = connect(get("/a"));
  second.receive(";");
  // A response arrives just before its connection counts as idle, but long before the next does.
  std::this_thread::sleep_for(100ms);
  connect(get("/a")).receive(";");
  first.send(get("/b"));
  first.receive("/b");

  connect(get("/a")).receive(";");
  EXPECT_EQ(Reply(second.receive()).body, "/a 0 of 0;");
  first.send(get("/c"));
  first.receive("/c");
}

TEST_F(Http, SilentAndHalfSentHeadsShutNobodyOut) {
  start(4);
  for (int i = 0; i < 100; ++i) connect(i % 2 == 0 ? "" : "GET /a HTTP/1.1\r\nHo");
  EXPECT_EQ(status_of("/a"), 200);
  EXPECT_THAT(Reply(clients.front().receive()).error(), HasSubstr("busy"));
}

TEST_F(Http, WhenAllAreBusyOnlyHealthIsAnswered) {
  start(2);
  for (int i = 0; i < 2; ++i) connect(get("/hold"));
  await_requests(2);
  for (int i = 0; i < 100; ++i) connect(post_head("/a", 5));
  EXPECT_EQ(status_of("/health"), 200);
  for (auto client = std::next(clients.begin(), 2); client != clients.end(); ++client) {
    const Reply reply(client->receive());
    EXPECT_EQ(reply.status, 503);
    EXPECT_THAT(reply.head, HasSubstr("Retry-After"));
    EXPECT_THAT(reply.error(), HasSubstr("busy"));
  }
  released = true;
  clients.front().receive("/hold 0 of 0;");
}

TEST_F(Http, AStalledBodyGivesWay) {
  start(1);
  Connection& stalled = connect(post_head("/a", 10) + "12345");
  await_requests(1);
  for (int tries = 0; status_of("/a") != 200; std::this_thread::sleep_for(100ms))
    ASSERT_LT(++tries, 600);
  EXPECT_EQ(Reply(stalled.receive()).status, 408);
}

TEST_F(Http, NoSlowClientKeepsItsPlace) {
  start(10, {200ms, 200ms, 200ms});
  EXPECT_EQ(connect().receive(), "");
  EXPECT_EQ(Reply(connect(get("/a")).receive()).status, 200);
  for (const std::string& opening :
       {std::string("GET /a HTTP/1.1\r\nA: "), post_head("/a", 9999)}) {
    Connection& client = connect(opening);
    for (int sent = 0; !has_news(client, 10ms); client.send("x")) ASSERT_LT(++sent, 6000);
    const Reply reply(client.receive());
    EXPECT_EQ(reply.status, 408);
    EXPECT_THAT(reply.error(), HasSubstr("too slowly"));
  }
}

TEST_F(Http, AStreamThatIsNotReadGivesUpItsPlace) {
  start(1, {1h, 1h, 200ms});
  connect(get("/stream")).receive("...");
  for (int tries = 0; status_of("/a") != 200; std::this_thread::sleep_for(100ms))
    ASSERT_LT(++tries, 600);
}

TEST_F(Http, AHandlersOwnDelayIsNotTheClients) {
  start(1, {1h, 300ms, 1h});
  Connection& client = connect(post_head("/hold", 1 << 20));
  const auto sending =
      std::async(std::launch::async, [&] { client.send(std::string(1 << 20, 'x')); });
  std::this_thread::sleep_for(600ms);
  released = true;
  client.receive("1048576 of 1048576;");
  sending.wait();
}

TEST_F(Http, TheEndWaitsForNoClientButAReaderGetsEverything) {
  start(10);
  Connection& reader = connect(get("/stream"));
  Connection& half_a_body = connect(post_head("/a", 10) + "12345");
  connect(get("/stream"));  // and never read
  connect("GET /a HT");
  connect(get("/a")).receive(";");
  await_requests(4);

  const auto stopped = std::async(std::launch::async, [&] { stop(); });
  EXPECT_THAT(Reply(half_a_body.receive()).error(), HasSubstr("shutting down"));
  EXPECT_TRUE(reader.receive().ends_with("last words\r\n0\r\n\r\n"));
  EXPECT_EQ(stopped.wait_for(1min), std::future_status::ready);
  clients.clear();
}

TEST_F(Http, ALowLimitOnOpenFilesIsRaised) {
  rlimit before = {};
  ::getrlimit(RLIMIT_NOFILE, &before);
  if (before.rlim_max < 1024) GTEST_SKIP() << "the hard limit is too low";
  const rlimit low = {256, before.rlim_max};
  ::setrlimit(RLIMIT_NOFILE, &low);
  start(300);
  for (int i = 0; i < 300; ++i) connect(get("/a")).receive(";");
  EXPECT_FALSE(has_news(clients.front(), 0ms));
  stop();
  ::setrlimit(RLIMIT_NOFILE, &before);
}

}  // namespace
}  // namespace pd::test
