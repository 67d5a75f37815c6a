#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "backends/remote/call.h"
#include "base/channel.h"
#include "base/json.h"
#include "device/runner.h"
#include "model/model.h"

namespace pd::remote {

// What we know of one prefill worker. A thread keeps that fresh, so that no request has to wait to
// learn that the worker is away, and so that it is used again once it is back. Any thread may call.
class Peer {
 public:
  // Throws UsageError for a bad address or key. Nothing is sent yet.
  Peer(const std::string& url, PeerOptions options);
  ~Peer();

  // Shakes hands. Call it once, before the rest. Throws Error if the worker is unsuitable, or is
  // away and the options do not allow that.
  void connect(const std::shared_ptr<const Model>& model);

  const Address& address() const { return address_; }
  const PeerOptions& options() const { return options_; }

  struct Status {
    std::string trouble;    // why it should not be tried, or ""
    std::string engine_id;  // of the last process there whose model was ours
    int context = 0;        // that process's
    int host_threads = 0;   // of this machine's, if it runs here too and on the processor
  };
  Status status() const;
  std::uint64_t received_bytes() const { return received_bytes_; }

  // For KV that the worker holds under `handle`.
  Ticket ticket(std::string handle) const;

  // For pulls. The first takes a start frame's text, and throws Unsuitable for another model
  // or, unless the options allow it, a coarser copy of ours.
  // `known` is the engine id that the pull said it knew.
  void accept(std::string_view start, const std::string& known);
  void report_trouble(const std::string& trouble);
  void count_received(std::size_t bytes) { received_bytes_ += bytes; }

 private:
  void watch();
  void greet();
  void release(const std::string& handle) const;

  Address address_;
  PeerOptions options_;
  std::shared_ptr<const Json> our_model_;
  mutable std::mutex mutex_;
  Status status_;
  std::atomic<std::uint64_t> received_bytes_ = 0;
  std::shared_ptr<Channel<std::string>> releases_ = std::make_shared<Channel<std::string>>();
  std::atomic<bool> stopping_ = false;
  std::thread watcher_;
};

}  // namespace pd::remote
