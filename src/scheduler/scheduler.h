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
#include "planner/planner.h"
#include "scheduler/job.h"
#include "scheduler/limits.h"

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

// Takes requests through the runners that the planner chooses for each. It batches them, keeps two
// steps in flight on each runner, and hands KV over layer by layer.
//
// One thread owns all its state and never waits on a device. Any thread may call it.
class Scheduler {
 public:
  using Events = std::shared_ptr<Channel<Event>>;

  // `workers` are the planner's members, in order.
  Scheduler(std::vector<std::unique_ptr<Worker>> workers, planner::Planner planner,
            const SchedulerLimits& limits = {});
  ~Scheduler();  // Cancels what is left, and waits for the steps that have begun.

  int context() const { return decode_.worker->capacity().context; }

  SchedulerLoad load() const;  // a moment ago

  // Throws Busy, or Error for a request that cannot run, such as a prompt over the context.
  Events submit(Request request);
  // Work stops within a step. Does nothing if the request has ended.
  void cancel(const Events& events);

 private:
  struct Sent {
    SeqId seq = 0;
    Sweep::Piece piece;
  };

  // scheduler.cpp: a request's life.
  void serve();
  Job* find(SeqId seq);
  void admit();
  std::optional<Prefix> longest_held(const Job& job) const;
  bool should_wait(const Job& job) const;
  void start(SeqId seq, Job& job);
  planner::Situation situation_for(Job& job);
  void assign(SeqId seq, Job& job);
  void replan(SeqId seq, Lane& culprit, const std::string& reason);
  void on_decode_failure(SeqId seq, const ItemResult& result);
  void finish(SeqId seq, Finish reason);
  void report(Job& job, Finish reason);
  Job release(SeqId seq, bool keep_kv);
  void retire(Lane& lane, SeqId seq, const Job& job, bool keep_kv);
  static bool drop_cache(Lane& lane);

  // steps.cpp: what goes to the runners, and what comes back.
  bool send_step(Lane& lane);
  bool send_whole_step(Lane& lane);
  bool send_layer_step(Lane& lane);
  Item make_item(const Sent& sent, Job& job, const Lane& lane);
  KvSink tee_for(SeqId seq, const Job& job, const Lane& lane);
  static KvSink sink_into(const Lane& lane, SeqId seq, const Job& job);
  void submit_step(Lane& lane, const std::vector<Sent>& sent);
  void on_step(Lane& lane, const std::vector<Sent>& sent, const Worker::StepResult& result);
  void on_fault(Lane& lane, SeqId seq, const ItemResult& result);
  void on_landed(Lane& lane, const Sent& sent, Clock::time_point prefilled);
  void on_token(SeqId seq, Job& job, const ItemResult& result);
  void learn_from(Job& job);

  // Wraps a handler so that a worker's call to it runs on the scheduler's thread.
  template <class Result>
  std::function<void(Result)> here(std::function<void(Result)> handler) {
    return [this, run = std::move(handler)](Result result) {
      inbox_.push([run, value = std::move(result)]() mutable { run(std::move(value)); });
    };
  }

  planner::Planner planner_;
  int layers_;
  SchedulerLimits limits_;
  Channel<std::function<void()>> inbox_;  // an empty function stops the thread
  std::vector<Lane> lanes_;               // one for each of the planner's members
  Lane& decode_;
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
