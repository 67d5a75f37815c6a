// Who is let in, and the limits on what they send.

#include "server/guard.h"

#include "server/served.h"

namespace pd::test {
namespace {

using testing::HasSubstr;
using testing::Not;

TEST(Guard, TheKeyCoversEverythingButHealth) {
  const Served served([](auto&, server::ServerOptions& options) { options.api_key = "sesame"; });
  EXPECT_EQ(served.get("/health").status, 200);
  for (const char* path : {"/v1/models", "/metrics", "/tokenize", "/v1/completions", "/nowhere"}) {
    for (const std::string key : {"", "sesam", "sesamesesame", "Sesame"}) {
      const std::string header = "Authorization: Bearer " + key + "\r\n";
      EXPECT_EQ(served.get(path, header).status, 401);
      EXPECT_THAT(served.post(path, Json::object(), header).error(), HasSubstr("API key"));
    }
  }
  EXPECT_EQ(served.get("/v1/models").status, 401);
  EXPECT_EQ(served.get("/v1/models", "Authorization: bearer sesame\r\n").status, 200);
}

TEST(Guard, OnLoopbackAForeignHostIsRefused) {
  const Served served;
  for (const std::string host : {"localhost:80", "127.0.0.1", "[::1]:8080", "LOCALHOST"}) {
    EXPECT_EQ(served.get("/health", "Host: " + host + "\r\n").status, 200) << host;
  }
  for (const std::string host : {"example.org", "localhost.example.org", "127.0.0.1.example.org"}) {
    EXPECT_EQ(served.get("/health", "Host: " + host + "\r\n").status, 403) << host;
  }
}

TEST(Guard, AContainerMayUseItsNameForThisMachine) {
  const Served served;
  for (const std::string host :
       {"host.docker.internal:8080", "HOST.containers.internal", "host.lima.internal:1"}) {
    EXPECT_EQ(served.get("/health", "Host: " + host + "\r\n").status, 200) << host;
    EXPECT_EQ(served.get("/health", "Host: " + host + "\r\nOrigin: http://example.org\r\n").status,
              403);
  }
  for (const std::string host :
       {"host.docker.internal.example.org", "a.host.docker.internal", "wiki.internal"}) {
    EXPECT_EQ(served.get("/health", "Host: " + host + "\r\n").status, 403) << host;
  }
  EXPECT_FALSE(server::is_loopback("host.docker.internal"));
}

TEST(Guard, OtherOriginsAreOffUnlessAllowed) {
  const Served served([](auto&, server::ServerOptions& options) {
    options.allowed_origins = {"https://example.org"};
  });
  EXPECT_EQ(served.get("/v1/models", "Origin: http://localhost\r\n").status, 200);
  for (const std::string origin : {"null", "http://localhost:3000", "https://example.org.test"}) {
    const Reply reply = served.post("/tokenize", {{"prompt", "a"}}, "Origin: " + origin + "\r\n");
    EXPECT_EQ(reply.status, 403);
    EXPECT_THAT(reply.head, Not(HasSubstr("Access-Control")));
  }
  const Reply preflight = exchange(
      served.port(),
      http_request(
          "OPTIONS", "/v1/completions", {},
          "Origin: https://example.org\r\nAccess-Control-Request-Headers: authorization\r\n"));
  EXPECT_THAT(preflight.head, HasSubstr("Access-Control-Allow-Origin: https://example.org"));
  EXPECT_THAT(preflight.head, HasSubstr("Access-Control-Allow-Headers: authorization"));
}

TEST(Guard, BadBodiesAndPathsGetOneClearError) {
  const Served served;
  const auto send = [&](std::string_view path, const std::string& body,
                        std::string_view headers = {}) {
    const Reply reply = exchange(served.port(), http_request("POST", path, body, headers));
    return fmt::format("{} {}", reply.status, reply.error());
  };
  EXPECT_EQ(send("/tokenize", std::string(server::kMaxBodyBytes + 1, ' ')),
            "413 the body is over the limit of 16 MiB");
  EXPECT_THAT(send("/tokenize", std::string(100000, '[')), HasSubstr("400 the body nests deeper"));
  EXPECT_THAT(send("/tokenize", "{\"prompt\": \"\xFF\"}"),
              HasSubstr("400 the body is not valid JSON"));
  EXPECT_EQ(send("/tokenize", "[]"), "400 the body must be an object");
  EXPECT_THAT(send("/tokenize", "", "Content-Type: multipart/form-data\r\n"), HasSubstr("415"));
  EXPECT_THAT(send("/v1/models", "{}"), HasSubstr("405"));
  EXPECT_THAT(send("/" + std::string(8000, 'a'), "{}"), HasSubstr("404"));
  Connection other_protocol(served.port());
  other_protocol.send("PRI * HTTP/2.0\r\n\r\n");
  EXPECT_THAT(other_protocol.receive("}}"), HasSubstr("not well-formed HTTP"));

  // As curl sends it when no type is given.
  const Reply form = served.post("/tokenize", {{"prompt", std::string(20000, 'a')}},
                                 "Content-Type: application/x-www-form-urlencoded\r\n");
  EXPECT_EQ(form.json()["count"], 20000);
}

TEST(Guard, APortInUseIsAnErrorAndALoadingServerSaysSo) {
  const server::Server first({.port = 0});
  EXPECT_THAT(error_of([&] { const server::Server second({.port = first.port()}); }),
              HasSubstr("in use"));
  const Reply reply = exchange(first.port(), http_request("GET", "/health"));
  EXPECT_EQ(reply.status, 503);
  EXPECT_THAT(reply.error(), HasSubstr("loading"));
}

}  // namespace
}  // namespace pd::test
