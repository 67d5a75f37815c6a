#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <thread>

#include "base/channel.h"
#include "base/error.h"
#include "planner/planner.h"
#include "scheduler/background.h"
#include "scheduler/drafts/drafter.h"
#include "scheduler/drafts/lengths.h"
#include "scheduler/drafts/step_times.h"
#include "scheduler/job.h"
#include "scheduler/limits.h"
#include "scheduler/saved/restorer.h"
#include "scheduler/saved/saver.h"

namespace pd {

class PromptTooLong : public Error {
 public:
  // Clients know the error by how it opens.
  PromptTooLong(const std::string& length, int context, std::string_view remedy)
      : Error(fmt::format("the prompt is too long: it has {} tokens and the context holds {}; {}",
                          length, context, remedy)),
        tokens(length),
        limit(context) {}

  std::string tokens;  // such as "200" or "more than 9000"
  int limit;
};

// Throws Error if the prompt is empty, and PromptTooLong if it does not fit.
void check_prompt_length(std::size_t tokens, int context, std::string_view remedy = "shorten it");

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
  std::size_t cache_bytes = 0;        // with the checkpoints of running requests
  std::uint64_t computed_tokens = 0;  // ever, on any runner
};

// Takes requests through the runners that the planner chooses for each. It batches them, keeps two
// steps in flight on each runner, and hands KV over layer by layer.
//
// One thread owns all its state and never waits on a device or a disk. Any thread may call it.
class Scheduler {
 public:
  using Events = std::shared_ptr<Channel<Event>>;

  // `workers` are the planner's members, in order. `check_weights` is called before a step's
  // tokens are believed, and what it throws fails their requests.
  Scheduler(
      std::vector<std::unique_ptr<Worker>> workers, planner::Planner planner,
      const SchedulerLimits& limits = {}, std::function<void()> check_weights = [] {},
      Drafters drafters = {}, const saved::Options& saving = {});
  // Cancels what is left, and waits for the steps that have begun and for prompts to be saved.
  ~Scheduler();

  int context() const { return decode_.worker->capacity().context; }

  SchedulerLoad load() const;                                            // a moment ago
  std::string decoder_fault() const { return decode_.worker->fault(); }  // as Worker::fault
  // Requests that can be under way or queued at once.
  std::int64_t max_requests() const { return std::int64_t{limits_.parallel} + limits_.waiting; }

  // Throws Busy, or Error for a request that cannot run, such as a prompt over the context.
  Events submit(Request request);
  // Work stops within a step. Does nothing if the request has ended.
  void cancel(const Events& events);

 private:
  struct Candidate {
    SeqId seq = 0;
    Job* job = nullptr;
    int prompt_left = 0;
  };

  // scheduler.cpp: a request's life.
  void serve();
  std::function<void()> next_message();
  Job* find(SeqId seq);
  Job* find(const Events& events);  // waiting or active
  planner::Situation situation_for(Job& job);
  Prefix held_on(const Lane& helper, const Job& job) const;
  int streamed_at_once(const Lane& lane, const Job& job) const;
  void assign(SeqId seq, Job& job);
  Job& retry(SeqId seq, const Lane* culprit = nullptr);
  void replan(SeqId seq, Lane& culprit, const std::string& reason);
  bool evict(const Job& job, Lane& lane);
  bool evict_and_retry(SeqId seq, Lane& lane);
  void on_decode_failure(SeqId seq, const ItemResult& result);
  void end(const Events& events, Finish reason, const std::string& error = "");
  void finish(SeqId seq, Finish reason, const std::string& error = "");
  void report(Job& job, Finish reason, const std::string& error = "");
  Job release(SeqId seq, bool keep_kv);
  void retire(Lane& lane, SeqId seq, const Job& job, bool keep_kv);

  // admission.cpp: who begins.
  void admit();
  PrefixCache::Found longest_held(const Job& job) const;
  bool should_wait(const Job& job) const;
  void start(SeqId seq, Job& job);
  void go_on(SeqId seq, Job& job, const Positions& held);

  // saving.cpp: prompts on the disk.
  bool restore(SeqId seq, Job& job, Positions held);
  void on_restored(SeqId seq, SeqId filled, const Positions& held,
                   const saved::Restorer::Result& result);
  void save(SeqId seq, const Job& job);

  // checkpoints.cpp: where sequences can go back to.
  Positions held_by(const Job& job) const;
  void plan_checkpoints(SeqId seq, Job& job, Positions inherited);
  void roll_checkpoints(SeqId seq, Job& job, int position);
  void set_checkpoints(SeqId seq, Job& job, const std::vector<int>& wanted);
  std::size_t running_checkpoint_bytes() const;
  std::size_t cache_room(const Lane& lane) const;
  PrefixCache::Entry entry_for(const Lane& lane, const Job& job) const;

  // batching.cpp: who is in the next step.
  bool send_step(Lane& lane);
  std::vector<Candidate> candidates(const Lane& lane);
  bool send_whole_step(Lane& lane);
  bool send_slice(Lane& lane);
  bool send_layer_step(Lane& lane);

  // drafting.cpp: guesses that go along with answers.
  struct Proposal;
  struct Drafted {
    double round_ms = 0;
    std::string error;
  };
  bool may_draft(const Job& job) const;
  int longest_draft(const Job& job) const;
  DraftCosts draft_costs(int answers, bool with_model) const;
  Draft guesses_at_hand(const Job& job) const;
  void follow_token(Job& job, std::span<const float> hidden) const;
  void consider_draft(Job& job);
  bool drafts_are_ready();
  std::vector<DraftRequest> draft_requests(std::span<const std::pair<SeqId, Job*>> jobs,
                                           int answers) const;
  Drafted complete(std::span<Proposal> proposals, std::span<const DraftRequest> requests) const;
  void take_drafts(std::span<Proposal> proposals, const Drafted& made, int answers);
  static void stop_drafting(Job& job, const std::string& reason);
  int check_draft(const Sent& sent, Job& job, std::span<const Token> sampled);
  void on_draft_fault(const Sent& sent, const ItemResult& result);

  // steps.cpp: what goes to the runners, and what comes back.
  Item make_item(const Sent& sent, Job& job, const Lane& lane);
  KvSink tee_for(SeqId seq, const Job& job, const Lane& lane);
  static KvSink sink_into(const Lane& lane, SeqId seq, const Job& job);
  void submit_step(Lane& lane, const std::vector<Sent>& sent);
  void on_step(Lane& lane, const std::vector<Sent>& sent, const Worker::StepResult& result);
  void time_step(Lane& lane, const std::vector<Sent>& sent, Interval time);
  void on_fault(Lane& lane, const Sent& sent, const ItemResult& result);
  void on_landed(Lane& lane, const Sent& sent, Clock::time_point prefilled);
  void on_outputs(const Sent& sent, Job& job, const ItemResult& result);
  void add_token(Job& job, OutputToken token);
  void on_tokens(SeqId seq, Job& job, int count);
  void ask_for_edits(SeqId seq, Job& job, int count);
  std::chrono::microseconds patience_for_edits() const;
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
  Retention retention_;
  SchedulerLimits limits_;
  std::function<void()> check_weights_;
  Channel<std::function<void()>> inbox_;  // an empty function stops the thread
  std::vector<Lane> lanes_;               // one for each of the planner's members
  Lane& decode_;
  std::deque<Job> waiting_;
  // Each attempt has a fresh id, so that late results of an abandoned one find no job.
  std::map<SeqId, Job> active_;
  // Answered, and about to be cached. The step that runs their last token is still in flight.
  std::map<SeqId, Job> ending_;
  SeqId next_seq_ = 1;
  std::size_t max_active_ = SIZE_MAX;  // lowered when memory runs out, until a request ends
  Clock::time_point asked_for_edits_;  // last

  Drafters drafters_;
  StepTimes step_times_;   // of the decode runner
  StepTimes round_times_;  // of the drafter
  bool awaits_drafts_ = false;
  Clock::time_point watch_until_;

  // For other threads to read.
  std::atomic<int> unfinished_ = 0;
  std::atomic<int> running_ = 0;
  std::atomic<std::size_t> cache_bytes_ = 0;
  std::atomic<std::uint64_t> computed_tokens_ = 0;

  // Both or neither.
  std::optional<saved::Saver> saver_;
  std::optional<saved::Restorer> restorer_;
  std::set<SeqId> filling_;  // the restorer has them, even if their requests have ended

  Background background_;  // makes masks and drafts; after inbox_, which it writes to
  std::thread thread_;
};

}  // namespace pd
