#include "backends/remote/peer.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "backends/remote/identity.h"
#include "backends/remote/pull.h"

namespace pd::remote {

using namespace std::chrono_literals;

namespace {

// A fleet's peers connect one after another, and the weights are read for only the first.
std::shared_ptr<const Json> shared_description(const std::shared_ptr<const Model>& model) {
  static std::mutex mutex;
  static std::weak_ptr<const Model> last_model;
  static std::weak_ptr<const Json> last_description;
  const std::lock_guard lock(mutex);
  std::shared_ptr<const Json> description = last_description.lock();
  if (!description || last_model.lock() != model) {
    last_description = description = std::make_shared<Json>(describe_model(*model));
    last_model = model;
  }
  return description;
}

}  // namespace

Peer::Peer(const std::string& url, PeerOptions options)
    : address_(url), options_(std::move(options)) {
  if (std::ranges::any_of(options_.key, [](unsigned char c) { return c < ' '; })) {
    fail<UsageError>("--peer-key has control characters, which no key can have");
  }
}

Peer::~Peer() {
  stopping_ = true;
  releases_->push("");
  if (watcher_.joinable()) watcher_.join();
}

void Peer::connect(const std::shared_ptr<const Model>& model) {
  our_model_ = shared_description(model);
  try {
    greet();
  } catch (const Error& error) {
    if (!options_.may_be_away || dynamic_cast<const Unsuitable*>(&error)) {
      fail("cannot use the worker at {}: {}", address_.url, error.what());
    }
    report_trouble(error.what());
  }
  watcher_ = std::thread([this] { watch(); });
}

Peer::Status Peer::status() const {
  const std::lock_guard lock(mutex_);
  return status_;
}

Ticket Peer::ticket(std::string handle) const {
  return {new std::string(std::move(handle)), [releases = releases_](const std::string* dropped) {
            releases->push(*std::unique_ptr<const std::string>(dropped));
          }};
}

void Peer::accept(std::string_view start, const std::string& known) {
  Status fresh;
  try {
    const Json theirs = parse_json(start, "its greeting");
    fresh = {"", theirs.at("engine_id"), theirs.at("context")};
    if (theirs.value("machine", "") == machine_id()) {
      fresh.host_threads = std::clamp(theirs.value("host_threads", 0), 0, 1 << 16);
    }
    if (known.empty() || fresh.engine_id != known) {
      const std::string mismatch =
          find_mismatch(*our_model_, theirs.at("model"), options_.allow_coarser);
      if (!mismatch.empty()) throw Unsuitable(mismatch);
    }
  } catch (const Json::exception&) {
    fail<Unsuitable>("its greeting is malformed");
  }
  const std::lock_guard lock(mutex_);
  status_ = std::move(fresh);
}

void Peer::report_trouble(const std::string& trouble) {
  const std::lock_guard lock(mutex_);
  status_.trouble = trouble;
}

void Peer::watch() {
  auto greeted = Clock::now();
  bool unsuitable = false;  // Such a worker sends its whole description each time.
  while (!stopping_) {
    const std::optional<std::string> handle = releases_->pop_within(250ms);
    const bool troubled = !status().trouble.empty();
    try {
      // What a worker in trouble holds is left to expire.
      if (handle && !handle->empty() && !troubled) release(*handle);
      if (Clock::now() - greeted < (troubled && !unsuitable ? 250ms : 5s)) continue;
      unsuitable = false;
      greet();
    } catch (const Full&) {
      unsuitable = false;
    } catch (const std::exception& error) {
      unsuitable = dynamic_cast<const Unsuitable*>(&error) != nullptr;
      report_trouble(error.what());
    }
    greeted = Clock::now();
  }
}

// A pull of no tokens.
void Peer::greet() {
  Network network;
  Pull pull(network, *this, {});
  while (!stopping_ && !pull.ended()) network.advance(20ms);
}

void Peer::release(const std::string& handle) const {
  Network network;
  const Call call(network, address_.url + "/kv/release", Json{{"handle", handle}}.dump(), options_,
                  [](auto) {});
  while (!stopping_ && !call.ended()) network.advance(20ms);
}

}  // namespace pd::remote
