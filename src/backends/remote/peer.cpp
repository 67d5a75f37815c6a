#include "backends/remote/peer.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "backends/remote/identity.h"
#include "backends/remote/pull.h"

namespace pd::remote {

using namespace std::chrono_literals;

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

void Peer::connect(const Model& model) {
  our_model_ = std::make_shared<Json>(describe_model(model));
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
      const std::string mismatch = find_mismatch(*our_model_, theirs.at("model"));
      if (!mismatch.empty()) fail<Unsuitable>("{}; load the same model on both sides", mismatch);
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
  while (!stopping_) {
    const std::optional<std::string> handle = releases_->pop_within(250ms);
    const bool troubled = !status().trouble.empty();
    try {
      // What a worker in trouble holds is left to expire.
      if (handle && !handle->empty() && !troubled) release(*handle);
      if (Clock::now() - greeted < (troubled ? 250ms : 5s)) continue;
      greet();
    } catch (const std::exception& error) {
      report_trouble(error.what());
    }
    greeted = Clock::now();
  }
}

// A pull of no tokens.
void Peer::greet() {
  Pull pull(*this, {});
  while (!stopping_ && !pull.advance(20ms)) continue;
}

void Peer::release(const std::string& handle) const {
  Call call(address_.url + "/kv/release", Json{{"handle", handle}}.dump(), options_, [](auto) {});
  while (!stopping_ && !call.advance(20ms)) continue;
}

}  // namespace pd::remote
