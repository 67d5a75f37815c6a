#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>

#include "base/channel.h"
#include "device/runner.h"
#include "scheduler/timeline.h"

namespace pd {

// A runner on a thread of its own. Any thread may call these functions; they queue their work, in
// order, and return at once. Callbacks run on the worker's thread and must not block.
//
// Nothing here throws once the runner is loaded. A call that fails leaves a fault on its sequence:
// later calls for it are skipped, and sync and submit report the fault, until it is closed.
class Worker {
 public:
  using Load = std::function<std::unique_ptr<Runner>()>;
  struct StepResult {
    std::vector<ItemResult> items;
    Interval time;  // from when the step before it was done, if it had to wait for that
  };
  using StepDone = std::function<void(StepResult)>;

  // Runs `load` on the new thread, waits for it, and throws what it throws.
  Worker(std::string name, const Load& load);
  ~Worker() { stop(); }

  const std::string& name() const { return name_; }
  const Capacity& capacity() const { return capacity_; }
  // The runner's KV memory, and how much of it was free a moment ago.
  std::size_t kv_bytes() const { return kv_bytes_; }
  std::size_t free_kv_bytes() const { return free_kv_bytes_; }

  // Why the whole device failed, or "" if it has not, or has run a step since.
  std::string fault() const;

  // Unlike the rest, this waits, and throws what `use` throws. The runner must be idle.
  void borrow(const std::function<void(Runner&)>& use);
  // So does this, for what sync reports. The worker must not be stopped meanwhile.
  ItemResult wait(SeqId seq, int length);

  void open(SeqId seq, std::optional<Prefix> from);
  void reserve(SeqId seq, int length);
  void set_checkpoints(SeqId seq, Positions positions);
  void truncate(SeqId seq, int length);
  void export_kv(SeqId seq, Range tokens, KvSink sink);
  void import_kv(SeqId seq, KvSlab slab, std::function<void(Interval)> landed);
  // Once all earlier calls are through, reports whether the sequence holds `length` positions.
  void sync(SeqId seq, int length, std::function<void(ItemResult)> done);
  // Also drops the sequence's items from steps that have not begun; they come back as failed.
  void close(SeqId seq);

  // The caller keeps to Capacity::steps.
  void submit(Step step, StepDone done);

  // Finishes what is queued and destroys the runner. Later calls are ignored.
  void stop();

 private:
  struct InFlight {
    std::vector<ItemResult> results;  // those that are ok await the runner's
    StepDone done;
    Clock::time_point began;
  };

  void serve();
  void call(SeqId seq, std::function<bool()> action);
  ItemResult state_of(SeqId seq);
  void begin_step(Step step, StepDone done);
  void finish_step(int overtaken = 0);
  bool step_is_finished();
  void set_fault(std::string fault);

  std::string name_;
  Capacity capacity_;
  std::size_t kv_bytes_ = 0;
  std::atomic<std::size_t> free_kv_bytes_ = 0;
  Channel<std::function<void()>> queue_;  // an empty function stops the thread

  mutable std::mutex mutex_;
  std::set<SeqId> closing_;
  std::string fault_;

  // Only the thread touches these.
  std::unique_ptr<Runner> runner_;
  std::map<SeqId, ItemResult> sequences_;  // the open ones, each with its fault or ok
  std::deque<InFlight> in_flight_;
  Clock::time_point last_finished_;

  std::thread thread_;
};

}  // namespace pd
