#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "engine/generation.h"
#include "model/model.h"
#include "server/fields.h"
#include "server/http.h"
#include "server/options.h"
#include "server/request_log.h"

namespace pd::server {

// The worker's side of docs/internals/kv-protocol.md: it reads prompts for other machines, and
// holds their KV, within a budget, until it has been sent. Any thread may call it.
class KvService {
 public:
  using Start = std::function<std::unique_ptr<Generation>(Request)>;

  // `model` must outlive this, and this the responses that it gives. `host_threads` is how many of
  // this machine's cores reading a prompt keeps busy.
  KvService(const Model& model, int context, int host_threads, Start start,
            const HoldLimits& limits);
  ~KvService();

  // Differs from one process to the next.
  const std::string& engine_id() const { return engine_id_; }
  std::size_t held_bytes() const { return held_bytes_; }
  std::uint64_t sent_bytes() const { return sent_bytes_; }

  // Begins on `tokens` at once, and returns a handle to pull their KV by. `checkpoints` are those
  // that the reader may ask for. Throws as Engine::start does, and Busy if the budget has no room.
  std::string hold(std::vector<Token> tokens, std::string cache_salt, const Positions& checkpoints);
  // Does nothing if the handle has been pulled or has expired.
  void release(const std::string& handle) { claim(handle); }

  // Throws as `hold` does. `abandoned` is polled, and ends the work. `log` may be null.
  HttpResponse pull(const Field& body, std::function<bool()> abandoned,
                    std::shared_ptr<LogEntry> log = nullptr);

 private:
  struct Transfer;
  struct Held {
    std::shared_ptr<Transfer> transfer;
    Clock::time_point expiry;
  };

  std::shared_ptr<Transfer> begin(std::vector<Token> tokens, std::string cache_salt, int from,
                                  const Positions& checkpoints, bool by_layer);
  std::shared_ptr<Transfer> claim(const std::string& handle);
  std::shared_future<std::string> greeting(const std::string& known_engine_id);
  void expire();

  const Model& model_;
  Retention retention_;
  int context_;
  int host_threads_;
  Start start_;
  std::size_t budget_;
  Clock::duration hold_time_;
  std::string engine_id_;
  std::atomic<std::size_t> held_bytes_ = 0;
  std::atomic<std::uint64_t> sent_bytes_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::shared_future<std::string> full_greeting_;
  std::map<std::string, Held> held_;
  bool stopping_ = false;
  std::thread sweeper_;
};

}  // namespace pd::server
