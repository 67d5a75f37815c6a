#include "model/hub/mock_hub.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <httplib.h>
#include <openssl/evp.h>

#include <array>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <utility>

#include "base/error.h"
#include "model/hub/names.h"

namespace pd::test {
namespace {

using httplib::Request;
using httplib::Response;

bool in_lfs(const std::string& name) {
  return name.ends_with(".safetensors") || name.ends_with(".gguf");
}

std::string digest_of(const std::string& name, const std::string& content) {
  const std::string hashed =
      in_lfs(name) ? content : "blob " + std::to_string(content.size()) + '\0' + content;
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned length = 0;
  EVP_Digest(hashed.data(), hashed.size(), digest.data(), &length,
             in_lfs(name) ? EVP_sha256() : EVP_sha1(), nullptr);
  return fmt::format("{:02x}", fmt::join(std::span(digest.data(), length), ""));
}

void refuse(Response& response, int status, const std::string& code) {
  response.status = status;
  response.set_header("X-Error-Code", code);
}

class Listener {
 public:
  explicit Listener(const httplib::Server::Handler& handler) {
    server_.new_task_queue = [] { return new httplib::ThreadPool(8); };
    server_.set_socket_options([](socket_t) {});  // By default, two servers may share a port.
    server_.set_tcp_nodelay(true);
    server_.Get(".*", handler);
    port_ = server_.bind_to_any_port("127.0.0.1");
    if (port_ < 0) fail("cannot listen on loopback");
    thread_ = std::thread([this] { server_.listen_after_bind(); });
    server_.wait_until_ready();
  }
  ~Listener() { stop(); }

  std::string origin() const { return fmt::format("http://127.0.0.1:{}", port_); }

  void stop() {
    server_.stop();
    if (thread_.joinable()) thread_.join();
  }

 private:
  httplib::Server server_;
  int port_ = 0;
  std::thread thread_;
};

}  // namespace

struct MockHub::Servers {
  MockModel& model;
  std::mutex mutex;
  std::vector<SeenRequest> seen;
  Listener store{[this](const Request& in, Response& out) { handle(in, out, true); }};
  Listener hub{[this](const Request& in, Response& out) { handle(in, out, false); }};

  explicit Servers(MockModel& served) : model(served) {}

  void handle(const Request& request, Response& response, bool at_store) {
    const std::lock_guard lock(mutex);
    const std::string& path = request.path;
    seen.push_back({request.method, path, request.get_header_value("Range"),
                    request.get_header_value("Authorization"), at_store});
    const std::string listing = "/api/models/" + model.id + "/revision/main";
    const std::string resolve = "/" + model.id + "/resolve/" + model.commit + "/";
    if (model.status != 0) {
      response.status = model.status;
    } else if (seen.back().authorization == "Bearer " + model.expired_token) {
      response.status = 401;
    } else if (at_store && !model.limits.empty()) {
      response.status = 429;
      for (const auto& [name, value] : model.limits.front()) response.set_header(name, value);
      model.limits.pop_front();
    } else if (!model.redirect.empty()) {
      response.set_redirect(model.redirect);
    } else if (path.starts_with("/content/")) {
      response.set_header("ETag", "\"the store's own\"");
      send_content(request, response, path.substr(9));
    } else if (path == listing) {
      send_listing(response);
    } else if (lower_case(path) == lower_case(listing)) {
      response.set_redirect(listing, 307);
    } else if (path.starts_with(resolve)) {
      send_location(request, response, path.substr(resolve.size()));
    } else {
      refuse(response, 401, "RepoNotFound");
    }
  }

  void send_listing(Response& response) const {
    std::vector<std::string> files;
    files.reserve(model.files.size());
    for (const auto& file : model.files) {
      files.push_back(fmt::format(R"({{"rfilename": {:?}}})", file.first));
    }
    const std::string truth = fmt::format(R"({{"id": "{}", "sha": "{}", "siblings": [{}]}})",
                                          model.id, model.commit, fmt::join(files, ","));
    response.set_content(model.listing.empty() ? truth : model.listing, "application/json");
  }

  void send_location(const Request& request, Response& response, const std::string& name) {
    if (!model.token.empty() && seen.back().authorization != "Bearer " + model.token) {
      return refuse(response, seen.back().authorization.empty() ? 401 : 403, "GatedRepo");
    }
    if (!model.files.contains(name)) return refuse(response, 404, "EntryNotFound");
    const std::string& content = model.files.at(name);
    const std::string etag =
        '"' + (model.etag.empty() ? digest_of(name, content) : model.etag) + '"';
    response.set_header("X-Repo-Commit", model.commit);
    if (model.mirror) {
      response.set_header("ETag", "W/" + etag);
      return send_content(request, response, name);
    }
    response.set_header("X-Linked-ETag", etag);
    const std::string location = "/content/" + httplib::encode_uri(name);
    if (!in_lfs(name)) return response.set_redirect(location, 307);
    response.set_header("X-Linked-Size",
                        model.size.empty() ? std::to_string(content.size()) : model.size);
    response.set_redirect(store.origin() + location, 302);
  }

  void send_content(const Request& request, Response& response, const std::string& name) {
    std::optional<Fault> fault;
    auto& faults = (seen.back().reads_head() ? model.head_faults : model.faults)[name];
    if (request.method == "GET" && !faults.empty()) {
      fault = faults.front();
      faults.pop_front();
    }
    std::string content = model.files.at(name);
    if (fault == Fault::kUnavailable) return refuse(response, 503, "Unavailable");
    if (fault == Fault::kCorrupt) content.back() ^= 1;
    if (fault == Fault::kTooLong) content += "more";
    if (fault == Fault::kIgnoreRange) response.status = 200;
    if (fault != Fault::kCut && fault != Fault::kStall) {
      return response.set_content(content, "application/octet-stream");
    }
    const auto send_some = [content, fault](std::size_t offset, std::size_t length,
                                            httplib::DataSink& sink) {
      sink.write(content.data() + offset, std::min(length, kBytesBeforeFault));
      // Until the client hangs up, or for long enough to show that it does not.
      for (int tick = 0; fault == Fault::kStall && sink.is_writable() && tick < 6000; ++tick) {
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      }
      return false;
    };
    response.set_content_provider(content.size(), "application/octet-stream", send_some);
  }
};

MockHub::MockHub() : servers_(std::make_unique<Servers>(model)) {}

MockHub::~MockHub() = default;

std::string MockHub::endpoint() const { return servers_->hub.origin(); }

void MockHub::stop() { servers_->hub.stop(); }

std::vector<SeenRequest> MockHub::take_requests() {
  const std::lock_guard lock(servers_->mutex);
  return std::exchange(servers_->seen, {});
}

std::string MockHub::etag_of(const std::string& name) const {
  return digest_of(name, model.files.at(name));
}

}  // namespace pd::test
