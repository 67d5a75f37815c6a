#include "model/hub/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <ctime>
#include <exception>
#include <sstream>

#include "base/system.h"
#include "model/hub/names.h"

namespace pd::hub {
namespace {

constexpr int kMaxRedirects = 10;
constexpr std::chrono::milliseconds kConnectTimeout = std::chrono::seconds(10);

// "scheme://host:port", or "" for anything but an HTTP or HTTPS address.
std::string origin_of(const std::string& url) {
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> parsed(curl_url(), curl_url_cleanup);
  if (!parsed || curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) return "";
  const auto part = [&](CURLUPart which) {
    char* text = nullptr;
    curl_url_get(parsed.get(), which, &text, CURLU_DEFAULT_PORT);
    const std::unique_ptr<char, decltype(&curl_free)> owner(text, curl_free);
    return lower_case(text ? text : "");
  };
  const std::string scheme = part(CURLUPART_SCHEME);
  if (scheme != "http" && scheme != "https") return "";
  return fmt::format("{}://{}:{}", scheme, part(CURLUPART_HOST), part(CURLUPART_PORT));
}

// The state of one request, as libcurl's callbacks see it.
struct Transfer {
  const Request& request;
  std::chrono::milliseconds stall_timeout;
  Response response;
  Clock::time_point last_heard = Clock::now();
  std::exception_ptr thrown;

  // An exception must not pass through libcurl, so it is kept for later.
  template <class Action>
  bool guard(const Action& action) {
    try {
      action();
    } catch (...) {
      thrown = std::current_exception();
    }
    return !thrown;
  }

  void add_header(std::string_view line) {
    if (line.starts_with("HTTP/")) {  // A proxy's answer may have come first.
      response.headers.clear();
      response.status = parse_count(line.substr(line.find(' ') + 1, 3)).value_or(0);
    } else if (const std::size_t colon = line.find(':'); colon != std::string_view::npos) {
      response.headers[lower_case(line.substr(0, colon))] = trim(line.substr(colon + 1));
    }
  }

  void deliver(std::string_view piece) const {
    if (request.on_body && response.status / 100 == 2) request.on_body(response, piece);
  }
};

std::size_t on_header(char* data, std::size_t, std::size_t size, void* state) {
  auto& transfer = *static_cast<Transfer*>(state);
  transfer.last_heard = Clock::now();
  return transfer.guard([&] { transfer.add_header({data, size}); }) ? size : 0;
}

std::size_t on_data(char* data, std::size_t, std::size_t size, void* state) {
  auto& transfer = *static_cast<Transfer*>(state);
  const bool delivered = transfer.guard([&] { transfer.deliver({data, size}); });
  // The body of a refusal or a redirect is not wanted, so it does not hold off the timeout.
  if (transfer.response.status / 100 == 2) transfer.last_heard = Clock::now();
  return delivered ? size : 0;
}

// Called at least once a second; anything but 0 ends the transfer.
int on_tick(void* state, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
  auto& transfer = *static_cast<Transfer*>(state);
  const auto silence = Clock::now() - transfer.last_heard;
  if (silence > transfer.stall_timeout) return 1;
  return silence > std::chrono::milliseconds(500) && !transfer.guard([&] { transfer.deliver({}); });
}

[[noreturn]] void fail_transfer(CURLcode code, const std::string& origin, bool answered) {
  switch (code) {
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
      fail("cannot verify {} ({}); set SSL_CERT_FILE to the certificates that your network needs",
           origin, curl_easy_strerror(code));
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_CONNECT:
    case CURLE_OPERATION_TIMEDOUT:
      if (!answered) {
        fail<UnreachableError>("cannot reach {} ({}); check the network, or give a local folder",
                               origin, curl_easy_strerror(code));
      }
      fail<TransientError>("cannot reach {} ({}); check the network, then run again to resume",
                           origin, curl_easy_strerror(code));
    case CURLE_ABORTED_BY_CALLBACK:
      fail<TransientError>("{} stopped answering; check the network, then run again to resume",
                           origin);
    default:
      fail<TransientError>("the connection to {} failed ({}); run again to resume", origin,
                           curl_easy_strerror(code));
  }
}

// The header lists limits such as `"api";r=0;t=55`: requests that remain, and seconds to the reset.
std::uint64_t seconds_to_reset(const std::string& header) {
  std::uint64_t longest = 0;
  std::istringstream limits(header);
  for (std::string limit; std::getline(limits, limit, ',');) {
    std::map<char, std::uint64_t> values;
    std::istringstream fields(limit);
    for (std::string field; std::getline(fields, field, ';');) {
      std::erase(field, ' ');
      if (field.find('=') == 1) values[field[0]] = parse_count(field.substr(2)).value_or(0);
    }
    if (values['r'] == 0) longest = std::max(longest, values['t']);
  }
  return longest;
}

}  // namespace

std::string Response::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

std::chrono::seconds Response::asked_wait() const {
  constexpr std::uint64_t kYear = std::uint64_t{365} * 24 * 3600;
  const std::string after = header("retry-after");
  std::uint64_t seconds = status == 429 ? seconds_to_reset(header("ratelimit")) : 0;
  if (const std::optional<std::uint64_t> count = parse_count(after)) {
    seconds = *count;
  } else if (const std::time_t date = curl_getdate(after.c_str(), nullptr); date >= 0) {
    const std::time_t sent = curl_getdate(header("date").c_str(), nullptr);  // Clocks may differ.
    seconds = std::max<std::time_t>(date - (sent >= 0 ? sent : std::time(nullptr)), 0);
  }
  return std::chrono::seconds(std::min(seconds, kYear));
}

void Http::Cleanup::operator()(void* curl) const { curl_easy_cleanup(curl); }

Http::Http(const HubSettings& settings)
    : settings_(settings), hub_origin_(origin_of(settings.endpoint)), curl_(curl_easy_init()) {
  if (!curl_) fail("libcurl failed to start; give a local folder as the model");
  if (hub_origin_.empty()) {
    fail("{:?} is not an http:// or https:// address; check HF_ENDPOINT", settings.endpoint);
  }
  const auto is_unprintable = [](unsigned char c) { return c <= ' ' || c > '~'; };
  if (std::any_of(settings.token.begin(), settings.token.end(), is_unprintable)) {
    fail("the hub token has characters that no token has; check HF_TOKEN and the token file");
  }
}

Response Http::send(const Request& request) {
  std::string url = request.url;
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    Response response = send_once(request, url);
    if (response.status == 401 && response.from_hub && !settings_.token.empty() &&
        !token_refused_) {
      token_refused_ = true;
      response = send_once(request, url);
      if (response.status < 400) {
        settings_.warn(
            "the hub refuses your token, so this download goes on without it; renew HF_TOKEN or "
            "the token file");
      }
    }
    if (response.redirect.empty() || (request.follow && !request.follow(response))) return response;
    const std::string next = origin_of(response.redirect);
    if (next.empty() || (origin_of(url).starts_with("https:") && !next.starts_with("https:"))) {
      fail("{} redirects to an unsafe address; check HF_ENDPOINT and any proxy", origin_of(url));
    }
    url = response.redirect;
  }
  fail("{} redirects more than {} times; check HF_ENDPOINT and any proxy", hub_origin_,
       kMaxRedirects);
}

Response Http::send_once(const Request& request, const std::string& url) {
  const std::string origin = origin_of(url);
  Transfer transfer{.request = request, .stall_timeout = settings_.stall_timeout};
  transfer.response.from_hub = origin == hub_origin_;

  CURL* curl = curl_.get();
  curl_easy_reset(curl);
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_NOBODY, request.head ? 1L : 0L);
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "pd-engine");
  curl_easy_setopt(curl, CURLOPT_ACCEPT_ENCODING, "identity");  // so that lengths are the files'
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 1L << 19);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT_MS, static_cast<long>(kConnectTimeout.count()));
  if (!settings_.ca_bundle.empty()) {
    curl_easy_setopt(curl, CURLOPT_CAINFO, settings_.ca_bundle.c_str());
  }
  if (request.offset > 0 || request.end) {
    const std::string last = request.end ? std::to_string(*request.end - 1) : "";
    curl_easy_setopt(curl, CURLOPT_RANGE, fmt::format("{}-{}", request.offset, last).c_str());
  }
  if (transfer.response.from_hub && !settings_.token.empty() && !token_refused_) {
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, settings_.token.c_str());
  }
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_data);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_tick);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);

  const CURLcode code = curl_easy_perform(curl);
  char* redirect = nullptr;
  curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &redirect);
  if (redirect) transfer.response.redirect = redirect;
  curl_easy_reset(curl);  // The handle outlives `transfer`, and must forget it.

  if (transfer.thrown) std::rethrow_exception(transfer.thrown);
  answered_ = answered_ || transfer.response.status != 0;
  if (code != CURLE_OK) fail_transfer(code, origin, answered_);
  return std::move(transfer.response);
}

std::string escape_path(std::string_view path) {
  constexpr std::string_view kKept =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-._~/";
  std::string escaped;
  for (const char c : path) {
    if (kKept.find(c) != std::string_view::npos) {
      escaped += c;
    } else {
      escaped += fmt::format("%{:02X}", static_cast<unsigned char>(c));
    }
  }
  return escaped;
}

}  // namespace pd::hub
