#include "backends/remote/call.h"

#include <curl/curl.h>

#include <exception>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/system.h"

namespace pd::remote {
namespace {

template <class T, auto kFree>
using Owned = std::unique_ptr<T, std::integral_constant<decltype(kFree), kFree>>;

constexpr std::size_t kMaxRefusalBytes = 4096;

[[noreturn]] void fail_refused(long status, const std::string& body) {
  std::string cause;
  bool full = status == 429;
  try {
    const Json error = parse_json(body, "").at("error");
    cause = error.at("message");
    full |= error.value("code", Json()) == "too_many_connections";
  } catch (const std::exception&) {
    cause = "no reason given";
  }
  cause = fmt::format("it answered {} {:?}", status, cause.substr(0, 300));
  if (status == 401) fail<Unsuitable>("it refused the key; give its --api-key as --peer-key");
  if (full) throw Full(cause);
  if (status >= 502) throw Away(cause);
  if (status == 400 || status == 408 || status == 413 || status == 500) throw Error(cause);
  throw Unsuitable(cause);
}

}  // namespace

Address::Address(const std::string& text) : url(text.substr(0, text.find_last_not_of('/') + 1)) {
  const Owned<CURLU, curl_url_cleanup> parsed(curl_url());
  const auto part = [&](CURLUPart which) {
    char* found = nullptr;
    curl_url_get(parsed.get(), which, &found, CURLU_DEFAULT_PORT);
    const Owned<char, curl_free> owner(found);
    return std::string(found ? found : "");
  };
  if (!parsed || !(url.starts_with("http://") || url.starts_with("https://")) ||
      url.find_first_of("@?#") != std::string::npos ||
      curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) {
    fail<UsageError>("{:?} is not a worker's address; write it as http://HOST:PORT", text);
  }
  if (url.ends_with("/v1")) url.resize(url.size() - 3);  // as OpenAI's clients are given it
  host = part(CURLUPART_HOST);
  if (host.starts_with('[')) host = host.substr(1, host.size() - 2);
  port = std::stoi(part(CURLUPART_PORT));
}

struct Call::State {
  Network& network;
  std::string body;
  OnBody on_body;
  std::chrono::milliseconds timeout;
  Clock::time_point last_heard = Clock::now();
  std::string refusal;
  std::exception_ptr thrown;  // it must not pass through libcurl
  Owned<curl_slist, curl_slist_free_all> headers;
  Owned<CURL, curl_easy_cleanup> easy{curl_easy_init()};

  long status() const {
    long code = 0;
    curl_easy_getinfo(easy.get(), CURLINFO_RESPONSE_CODE, &code);
    return code;
  }

  static std::size_t receive(char* data, std::size_t /*one*/, std::size_t size, void* self) {
    State& state = *static_cast<State*>(self);
    try {
      if (state.status() == 200) {
        state.on_body({data, size});
        state.last_heard = Clock::now();
      } else if (state.refusal.append(data, size).size() > kMaxRefusalBytes) {
        fail_refused(state.status(), "");
      }
    } catch (...) {
      state.thrown = std::current_exception();
    }
    return state.thrown ? 0 : size;
  }
};

Call::Call(Network& network, const std::string& url, std::string body, const PeerOptions& options,
           OnBody on_body)
    : state_(new State{network, std::move(body), std::move(on_body), options.timeout}) {
  State& state = *state_;
  CURL* easy = state.easy.get();
  if (!easy) fail("libcurl failed to start");
  for (const std::string& header :
       {std::string("Content-Type: application/json"), std::string("Expect:"),
        "Authorization: Bearer " + options.key}) {
    state.headers.reset(curl_slist_append(state.headers.release(), header.c_str()));
  }
  curl_easy_setopt(easy, CURLOPT_URL, url.c_str());
  curl_easy_setopt(easy, CURLOPT_PROXY, "");
  curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(easy, CURLOPT_FRESH_CONNECT, 1L);
  curl_easy_setopt(easy, CURLOPT_FORBID_REUSE, 1L);
  curl_easy_setopt(easy, CURLOPT_HTTPHEADER, state.headers.get());
  curl_easy_setopt(easy, CURLOPT_POSTFIELDS, state.body.c_str());
  curl_easy_setopt(easy, CURLOPT_BUFFERSIZE, 256L << 10);
  curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, &State::receive);
  curl_easy_setopt(easy, CURLOPT_WRITEDATA, &state);
  if (!options.ca_bundle.empty()) curl_easy_setopt(easy, CURLOPT_CAINFO, options.ca_bundle.c_str());
  network.add(easy);
}

Call::~Call() { state_->network.remove(state_->easy.get()); }

bool Call::ended() const {
  const State& state = *state_;
  if (state.thrown) std::rethrow_exception(state.thrown);
  const std::optional<int> result = state.network.result(state.easy.get());
  if (!result) {
    if (Clock::now() - state.last_heard < state.timeout) return false;
    fail<Away>("it was silent for {:g} s", milliseconds(state.timeout) / 1e3);
  }
  if (const long status = state.status(); status != 200 && status != 0)
    fail_refused(status, state.refusal);
  if (const auto code = static_cast<CURLcode>(*result); code != CURLE_OK) {
    if (state.status() == 200) fail("the connection broke: {}", curl_easy_strerror(code));
    fail<Away>("it cannot be reached: {}", curl_easy_strerror(code));
  }
  return true;
}

}  // namespace pd::remote
