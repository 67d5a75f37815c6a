// The half of a runner that lives on its caller's thread. It keeps the contract and the KV budget,
// and posts the work to its Session, so only collect and export_kv ever wait for MLX.

#include "backends/mlx/module/runner.h"

#include <mlx/memory.h>
#include <mlx/stream.h>

#include <algorithm>
#include <utility>

#include "backends/mlx/module/session.h"
#include "base/error.h"
#include "device/progress.h"

namespace pd::mlx {
namespace {

class MlxRunner : public Runner {
 public:
  MlxRunner(std::shared_ptr<const Model> model, const RunnerOptions& options, DType type,
            std::size_t spare_bytes, int step_tokens)
      : model_(std::move(model)),
        position_bytes_(model_->spec.position_bytes(size_of(type))),
        free_positions_((options.kv_bytes ? options.kv_bytes : spare_bytes) / position_bytes_),
        progress_(model_->spec, fit_capacity(model_->spec, options, free_positions_, step_tokens)) {
    call([&] { session_ = std::make_unique<Session>(*model_, type, options.threads, thread_); });
  }

  ~MlxRunner() override {
    thread_.call([&] {
      thread_.wait_for_all();
      session_->guard([] { mx::synchronize(); });
      session_.reset();
      mx::clear_cache();
    });
  }

  Capacity capacity() const override { return progress_.capacity(); }
  std::size_t free_kv_bytes() const override {
    return std::max<std::int64_t>(free_positions_, 0) * position_bytes_;
  }

  // A prefix is charged for in full, since the first write copies it. As open cannot fail, that
  // may overdraw the budget; nothing grows until it is paid back.
  void open(SeqId seq, std::optional<Prefix> from) override {
    progress_.open(seq, from);
    hold(seq, progress_.length(seq));
    post([=](Session& session) { session.open(seq, from); });
  }

  bool reserve(SeqId seq, int length) override {
    if (length <= progress_.length(seq) || length <= held_.at(seq)) return true;
    const std::int64_t most = held_.at(seq) + free_positions_;
    if (length > most) return false;
    hold(seq, std::min(round_up<std::int64_t>(length, KvCache::kGrowth), most));
    return true;
  }

  int length(SeqId seq) const override { return progress_.length(seq); }

  void truncate(SeqId seq, int length) override {
    progress_.truncate(seq, length);
    hold(seq, std::min<std::int64_t>(held_.at(seq), round_up(length, KvCache::kGrowth)));
    post([=](Session& session) { session.truncate(seq, length); });
  }

  void close(SeqId seq) override {
    progress_.close(seq);
    hold(seq, 0);
    held_.erase(seq);
    thread_.post([this, seq] { session_->close(seq); });
  }

  void submit(Step step) override {
    std::vector<ItemResult> results = progress_.check(step);
    for (std::size_t i = 0; i < results.size(); ++i) {
      Item& item = step.items[i];
      if (!results[i].ok()) continue;
      if (!reserve(item.seq, item.end())) {
        results[i] = ItemResult::out_of_memory();
        continue;
      }
      progress_.advance(item, step.layers);
      if (item.tee) item.tee = on_this_thread(std::move(item.tee));
    }
    keep_ok_items(step, results);
    checked_.push_back(std::move(results));
    thread_.post([this, work = std::move(step)] {
      session_->submit(work, [this](std::vector<ItemResult> computed, std::string fault) {
        inbox_.push([this, outcome = Outcome{std::move(computed), std::move(fault)}]() mutable {
          done_.push_back(std::move(outcome));
        });
      });
    });
  }

  bool finished() override {
    while (const auto delivery = inbox_.pop_within({})) (*delivery)();
    return checked_.empty() || !done_.empty();
  }

  std::vector<ItemResult> collect() override {
    if (checked_.empty()) fail("there is no step to collect");
    while (done_.empty()) inbox_.pop()();
    std::vector<ItemResult> results = std::move(checked_.front());
    Outcome outcome = std::move(done_.front());
    checked_.pop_front();
    done_.pop_front();
    if (!outcome.fault.empty()) throw Error(outcome.fault);
    merge_results(results, std::move(outcome.results));
    return results;
  }

  void export_kv(SeqId seq, Range tokens, const KvSink& sink) override {
    progress_.check_export(seq, tokens);
    if (tokens.empty()) return;
    for (int layer = 0; layer < model_->spec.layer_count(); ++layer) {
      KvSlab slab;
      call([&] { slab = session_->read_kv(seq, layer, tokens); });
      sink(std::move(slab));
    }
  }

  bool import_kv(SeqId seq, const KvSlab& slab) override {
    progress_.check_import(seq, slab);
    if (!reserve(seq, slab.tokens.end)) return false;
    progress_.advance(seq, slab);
    post([=](Session& session) { session.write_kv(seq, slab); });
    return true;
  }

 private:
  struct Outcome {
    std::vector<ItemResult> results;  // of the items that passed their checks
    std::string fault;
  };

  void hold(SeqId seq, std::int64_t positions) {
    free_positions_ += std::exchange(held_[seq], positions) - positions;
  }

  void post(std::function<void(Session&)> action) {
    thread_.post([this, run = std::move(action)] { session_->guard([&] { run(*session_); }); });
  }

  void call(const std::function<void()>& action) {
    try {
      thread_.call(action);
    } catch (const Error&) {
      throw;
    } catch (const std::exception& error) {
      throw Error(describe_fault(error));
    }
  }

  // A sink that the session may call, and whose slabs reach `sink` in finished or collect.
  KvSink on_this_thread(KvSink sink) {
    return [this, shared = std::make_shared<KvSink>(std::move(sink))](KvSlab slab) {
      inbox_.push([shared, kv = std::move(slab)] { (*shared)(kv); });
    };
  }

  std::shared_ptr<const Model> model_;
  std::size_t position_bytes_;
  std::int64_t free_positions_;
  std::map<SeqId, std::int64_t> held_;  // positions charged to each sequence
  Progress progress_;

  std::deque<std::vector<ItemResult>> checked_;  // for each step in flight
  std::deque<Outcome> done_;
  Channel<std::function<void()>> inbox_;  // what the session has for this thread to do

  MlxThread& thread_ = MlxThread::instance();
  std::unique_ptr<Session> session_;  // made, used and destroyed on thread_
};

}  // namespace

std::unique_ptr<Runner> make_runner(std::shared_ptr<const Model> model,
                                    const RunnerOptions& options, DType type,
                                    std::size_t spare_bytes, int step_tokens) {
  return std::make_unique<MlxRunner>(std::move(model), options, type, spare_bytes, step_tokens);
}

}  // namespace pd::mlx
