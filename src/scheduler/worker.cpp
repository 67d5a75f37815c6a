#include "scheduler/worker.h"

#include <algorithm>
#include <future>

#include "base/error.h"
#include "base/system.h"

namespace pd {

using namespace std::chrono_literals;

namespace {

// A step with drafts comes this soon after the last has ended, and a thread is slow to wake.
constexpr auto kTurnaround = 300us;

// Naps delay a step's end by about a hundredth, and leave the core to other runners.
std::chrono::microseconds nap_after(Clock::duration quiet) {
#ifdef __APPLE__
  // A busy core would cost more power than the GPU's answer does, and the next step is queued
  // already.
  if (quiet < 10ms) return 100us;
#else
  if (quiet < 10ms) return 0us;
#endif
  return std::min<std::chrono::microseconds>(quiet / 100us * 1us, 1ms);
}

}  // namespace

Worker::Worker(std::string name, const Load& load) : name_(std::move(name)) {
  std::packaged_task<void()> start([&] {
    runner_ = load();
    capacity_ = runner_->capacity();
    free_kv_bytes_ = kv_bytes_ = runner_->free_kv_bytes();
  });
  std::future<void> started = start.get_future();
  thread_ = std::thread([this, task = std::move(start)]() mutable {
    task();
    if (runner_) serve();
  });
  try {
    started.get();
  } catch (...) {
    thread_.join();
    throw;
  }
}

void Worker::stop() {
  if (!thread_.joinable()) return;
  queue_.push(nullptr);
  thread_.join();
}

// Waiting inside collect would hold back the next step and let the device run dry, so while a step
// is in flight the thread watches both the runner and the queue: eagerly at first, then in naps.
void Worker::serve() {
  auto last_event = Clock::now();
  while (true) {
    std::optional<std::function<void()>> next;
    if (in_flight_.empty() && Clock::now() - last_finished_ > kTurnaround) {
      next = queue_.pop();
    } else if (!in_flight_.empty() && step_is_finished()) {
      finish_step(runner_->overtaken());
    } else if (next = queue_.pop_within(nap_after(Clock::now() - last_event)); !next) {
      std::this_thread::yield();
      continue;
    }
    if (next && !*next) break;
    if (next) (*next)();
    free_kv_bytes_ = runner_->free_kv_bytes();
    last_event = Clock::now();
  }
  while (!in_flight_.empty()) finish_step();
  runner_.reset();
}

// `action` returns false if it ran out of memory.
void Worker::call(SeqId seq, std::function<bool()> action) {
  queue_.push([this, seq, run = std::move(action)] {
    if (!state_of(seq).ok()) return;
    try {
      if (!run()) sequences_[seq] = ItemResult::out_of_memory();
    } catch (const std::exception& error) {
      sequences_[seq] = ItemResult::failure(error.what());
    }
  });
}

ItemResult Worker::state_of(SeqId seq) {
  const auto found = sequences_.find(seq);
  return found != sequences_.end() ? found->second : ItemResult::failure("the sequence is closed");
}

void Worker::borrow(const std::function<void(Runner&)>& use) {
  const auto task = std::make_shared<std::packaged_task<void()>>([&] { use(*runner_); });
  std::future<void> done = task->get_future();
  queue_.push([task] { (*task)(); });
  done.get();
}

ItemResult Worker::wait(SeqId seq, int length) {
  const auto state = std::make_shared<Channel<ItemResult>>();
  sync(seq, length, [state](ItemResult result) { state->push(std::move(result)); });
  return state->pop();
}

void Worker::open(SeqId seq, std::optional<Prefix> from) {
  queue_.push([this, seq] { sequences_[seq] = {}; });
  call(seq, [this, seq, from] {
    runner_->open(seq, from);
    return true;
  });
}

void Worker::reserve(SeqId seq, int length) {
  call(seq, [this, seq, length] { return runner_->reserve(seq, length); });
}

void Worker::set_checkpoints(SeqId seq, Positions positions) {
  call(seq, [this, seq, all = std::move(positions)] {
    runner_->set_checkpoints(seq, all);
    return true;
  });
}

void Worker::truncate(SeqId seq, int length) {
  call(seq, [this, seq, length] {
    runner_->truncate(seq, length);
    return true;
  });
}

void Worker::export_kv(SeqId seq, Range tokens, KvSink sink) {
  call(seq, [this, seq, tokens, to = std::move(sink)] {
    runner_->export_kv(seq, tokens, to);
    return true;
  });
}

void Worker::import_kv(SeqId seq, KvSlab slab, std::function<void(Interval)> landed) {
  call(seq, [this, seq, kv = std::move(slab), report = std::move(landed)] {
    const auto began = Clock::now();
    if (!runner_->import_kv(seq, kv)) return false;
    report({began, Clock::now()});
    return true;
  });
}

void Worker::sync(SeqId seq, int length, std::function<void(ItemResult)> done) {
  call(seq, [this, seq, length] {
    if (const int held = runner_->length(seq); held < length) {
      fail("only {} of {} positions arrived in every layer", held, length);
    }
    return true;
  });
  queue_.push([this, seq, report = std::move(done)] { report(state_of(seq)); });
}

void Worker::close(SeqId seq) {
  {
    const std::lock_guard lock(mutex_);
    closing_.insert(seq);
  }
  queue_.push([this, seq] {
    runner_->close(seq);
    sequences_.erase(seq);
    const std::lock_guard lock(mutex_);
    closing_.erase(seq);
  });
}

void Worker::submit(Step step, StepDone done) {
  queue_.push([this, work = std::move(step), report = std::move(done)]() mutable {
    begin_step(std::move(work), std::move(report));
  });
}

void Worker::begin_step(Step step, StepDone done) {
  std::vector<ItemResult> results;
  {
    const std::lock_guard lock(mutex_);
    for (const Item& item : step.items) {
      results.push_back(closing_.contains(item.seq) ? ItemResult::failure("the sequence is closed")
                                                    : state_of(item.seq));
    }
  }
  keep_ok_items(step, results);
  const auto began = Clock::now();
  try {
    runner_->submit(std::move(step));
    in_flight_.push_back({std::move(results), std::move(done), began});
  } catch (const std::exception& error) {
    while (!in_flight_.empty()) finish_step();  // so that steps are reported in order
    set_fault(error.what());
    done({std::vector(results.size(), ItemResult::failure(error.what())), {began, began}});
  }
}

bool Worker::step_is_finished() {
  try {
    return runner_->finished();
  } catch (const std::exception&) {
    return true;  // collect will meet the same fault, and report it
  }
}

std::string Worker::fault() const {
  const std::lock_guard lock(mutex_);
  return fault_;
}

void Worker::set_fault(std::string fault) {
  const std::lock_guard lock(mutex_);
  fault_ = std::move(fault);
}

void Worker::finish_step(int overtaken) {
  InFlight step = std::move(in_flight_[overtaken]);
  in_flight_.erase(in_flight_.begin() + overtaken);
  try {
    merge_results(step.results, runner_->collect());
    if (std::ranges::any_of(step.results, &ItemResult::ok)) set_fault("");
  } catch (const std::exception& error) {
    set_fault(error.what());
    std::ranges::fill(step.results, ItemResult::failure(error.what()));
  }
  // Another machine works on its steps side by side.
  const Interval time = {capacity_.holds_kv ? std::max(step.began, last_finished_) : step.began,
                         Clock::now()};
  last_finished_ = time.end;
  step.done({std::move(step.results), time});
}

}  // namespace pd
