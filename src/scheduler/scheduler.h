#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <thread>

#include "base/channel.h"
#include "base/error.h"
#include "scheduler/limits.h"
#include "scheduler/prefix_cache.h"
#include "scheduler/request.h"
#include "scheduler/worker.h"

namespace pd {

// Throws Error, giving both counts, if the prompt is empty or does not fit.
void check_prompt_length(std::size_t tokens, int context);

// What submit throws when the queue is full.
class Busy : public Error {
 public:
  using Error::Error;
};

struct SchedulerLoad {
  int running = 0;
  int waiting = 0;
  // On the decode runner. What is used includes the cache.
  std::size_t kv_bytes = 0;
  std::size_t used_kv_bytes = 0;
  std::size_t cache_bytes = 0;
  std::uint64_t computed_tokens = 0;  // ever, on any runner
};

// Takes requests through one runner, or through a prefill runner and a decode runner. It batches
// them, keeps two steps in flight on each runner, and hands KV over layer by layer.
//
// One thread owns all its state and never waits on a device. Any thread may call it.
class Scheduler {
 public:
  using Events = std::shared_ptr<Channel<Event>>;

  // `prefill` is null if the decode runner reads prompts itself. `peers` are further prefill
  // runners, for requests whose handover names them.
  Scheduler(int layers, std::unique_ptr<Worker> decode, std::unique_ptr<Worker> prefill,
            const SchedulerLimits& limits = {}, std::vector<std::unique_ptr<Worker>> peers = {});
  ~Scheduler();  // Cancels what is left, and waits for the steps that have begun.

  int context() const { return decode_.worker->capacity().context; }

  SchedulerLoad load() const;  // a moment ago

  // Throws Busy, or Error for a request that cannot run, such as a prompt over the context.
  Events submit(Request request);
  // Work stops within a step. Does nothing if the request has ended.
  void cancel(const Events& events);

 private:
  struct Lane {
    std::unique_ptr<Worker> worker;
    PrefixCache cache;
    int steps_in_flight = 0;
  };

  struct Job {
    Request request;
    Events events;
    std::vector<Token> tokens;  // the prompt, then the answer so far
    int limit = 0;              // the most that `tokens` may grow to
    LogitEdits edits;           // for the token after `tokens`
    Outcome outcome;
    Clock::time_point arrived;
    std::shared_ptr<std::atomic<std::size_t>> kv_bytes;  // counted on the workers' threads

    // The current attempt. Always confirmed <= submitted <= tokens.size() + 1.
    Lane* lane = nullptr;    // where the next tokens go; null while room is being reserved
    int submitted = 0;       // positions that have been put into steps
    int confirmed = 0;       // positions whose KV the decode runner is known to hold
    Lane* helper = nullptr;  // the prefill runner, until its part is done
    int split_end = 0;       // where that part ends
    bool alone = false;      // no other sequence has held memory during this attempt
  };

  struct Sent {
    SeqId seq = 0;
    Range tokens;
  };

  Lane make_lane(std::unique_ptr<Worker> worker) const;
  void serve();
  template <class Result>
  std::function<void(Result)> here(std::function<void(Result)> handler);
  Job* find(SeqId seq);

  void admit();
  std::optional<Prefix> longest_held(const Job& job) const;
  bool should_wait(const Job& job) const;
  Lane* choose_helper(Job& job);
  void start(SeqId seq, Job& job);
  KvSink sink_into(Lane& lane, SeqId seq, const Job& job);
  bool send_step(Lane& lane);
  std::optional<Item> next_item(SeqId seq, Job& job, int room);

  void on_prefilled(Lane& lane, const std::vector<Sent>& sent,
                    const std::vector<ItemResult>& results);
  void on_landed(Sent sent, const ItemResult& result, Clock::time_point prefilled);
  void on_decoded(Sent sent, const ItemResult& result);
  void confirm(Job& job, const std::string& device, Range tokens);

  void abandon_split(SeqId seq, const std::string& reason);
  void on_decode_failure(SeqId seq, const ItemResult& result);
  void finish(SeqId seq, Finish reason);
  void report(Job& job, Finish reason);
  Job release(SeqId seq, bool keep_kv);
  void retire(Lane& lane, SeqId seq, const Job& job, bool keep_kv);
  static bool drop_cache(Lane& lane);

  int layers_;
  SchedulerLimits limits_;
  Channel<std::function<void()>> inbox_;  // an empty function stops the thread
  Lane decode_;
  std::deque<Lane> helpers_;
  Lane* usual_helper_ = nullptr;
  std::deque<Job> waiting_;
  // Each attempt has a fresh id, so that late results of an abandoned one find no job.
  std::map<SeqId, Job> active_;
  SeqId next_seq_ = 1;
  std::size_t max_active_ = SIZE_MAX;  // lowered when memory runs out, until a request ends

  // For other threads to read.
  std::atomic<int> unfinished_ = 0;
  std::atomic<int> running_ = 0;
  std::atomic<std::size_t> cached_positions_ = 0;
  std::atomic<std::uint64_t> computed_tokens_ = 0;

  std::thread thread_;
};

}  // namespace pd
