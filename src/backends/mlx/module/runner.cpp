// The half of a runner that lives on its caller's thread. It keeps the contract and the KV budget,
// and posts the work to its Session, so only collect and export_kv ever wait for MLX.

#include "backends/mlx/module/runner.h"

#include <mlx/memory.h>
#include <mlx/stream.h>

#include <algorithm>
#include <climits>
#include <utility>

#include "backends/mlx/module/session.h"
#include "base/error.h"
#include "device/progress.h"

namespace pd::mlx {
namespace {

// The cost is a cautious guess: MLX's products for a few tokens repeat their arithmetic for each.
constexpr Capacity::Drafts kDrafts = {.step_tokens = 64, .token_cost = 0.35};

class MlxRunner : public Runner {
 public:
  MlxRunner(std::shared_ptr<const Model> model, const RunnerOptions& options, DType type,
            std::size_t spare_bytes, int step_tokens)
      : model_(std::move(model)),
        sizes_(model_->spec, size_of(type)),
        lag_(2 * KvCache::kGrowth + (options.step_tokens > 0 ? options.step_tokens : step_tokens)),
        free_bytes_(whole_positions(options.kv_bytes ? options.kv_bytes : spare_bytes)),
        progress_(model_->spec,
                  fit_capacity(model_->spec, options, positions_that_fit(), step_tokens, kDrafts)) {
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
  std::size_t free_kv_bytes() const override { return std::max<std::int64_t>(free_bytes_, 0); }

  // A prefix is charged for in full, since the first write copies it. As open cannot fail, that
  // may overdraw the budget; nothing grows until it is paid back.
  void open(SeqId seq, std::optional<Prefix> from) override {
    progress_.open(seq, from);
    const int length = progress_.length(seq);
    hold(seq, length);
    if (from && from->only_full_attention) charge(seq, {0, length * sizes_.full_position_bytes()});
    post([=](Session& session) { session.open(seq, from); });
    give_back(seq, 1);
  }

  bool reserve(SeqId seq, int length) override {
    if (length <= progress_.length(seq) || length <= held_.at(seq).positions) return true;
    const auto fits = [&](int positions) {
      return std::cmp_less_equal(bytes_for(progress_.checkpoints(seq), positions),
                                 static_cast<std::int64_t>(held_.at(seq).bytes) + free_bytes_);
    };
    if (!fits(length)) return false;
    hold(seq, most_that_fits({length, round_up(length, KvCache::kGrowth) + 1}, fits));
    return true;
  }

  int length(SeqId seq) const override { return progress_.length(seq); }

  // What they need is charged for when the sequence next grows.
  void set_checkpoints(SeqId seq, const Positions& positions) override {
    progress_.set_checkpoints(seq, positions);
    hold(seq, progress_.length(seq));
    give_back(seq, kPageTokens);
  }
  int resumable(SeqId seq, int wanted) const override { return progress_.resumable(seq, wanted); }

  void truncate(SeqId seq, int length) override {
    progress_.truncate(seq, length);
    hold(seq, std::min(held_.at(seq).positions, round_up(length, KvCache::kGrowth)));
    post([=](Session& session) { session.truncate(seq, length); });
    give_back(seq, 1);
  }

  void close(SeqId seq) override {
    progress_.close(seq);
    charge(seq, {});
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
    std::vector<SeqId> admitted(step.items.size());
    std::ranges::transform(step.items, admitted.begin(), &Item::seq);
    thread_.post([this, work = std::move(step)] {
      session_->submit(work, [this](std::vector<ItemResult> computed, std::string fault) {
        inbox_.push([this, outcome = Outcome{std::move(computed), std::move(fault)}]() mutable {
          done_.push_back(std::move(outcome));
        });
      });
    });
    for (const SeqId seq : admitted) give_back(seq, KvCache::kGrowth);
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
    for (const KvSlab& outline : progress_.outline_export(seq, tokens)) {
      KvSlab slab;
      call([&] { slab = session_->read_kv(seq, outline); });
      sink(std::move(slab));
    }
  }

  bool import_kv(SeqId seq, const KvSlab& slab) override {
    progress_.check_import(seq, slab);
    if (!reserve(seq, slab.tokens.end)) return false;
    progress_.advance(seq, slab);
    post([=](Session& session) { session.write_kv(seq, slab); });
    give_back(seq, KvCache::kGrowth);
    return true;
  }

 private:
  struct Outcome {
    std::vector<ItemResult> results;  // of the items that passed their checks
    std::string fault;
  };

  struct Held {
    int positions = 0;  // that it may grow to
    std::size_t bytes = 0;
  };

  std::int64_t whole_positions(std::size_t bytes) const {
    return static_cast<std::int64_t>(bytes - bytes % sizes_.position_bytes());
  }
  int positions_that_fit() const {
    return most_that_fits({0, INT_MAX}, [&](int positions) {
      return std::cmp_less_equal(bytes_for({}, positions), free_bytes_);
    });
  }
  std::size_t bytes_for(Positions held, int positions) const {
    held.erase(held.upper_bound(positions), held.end());
    held.insert(positions);
    return sizes_.bytes(held) + sizes_.lag_bytes(positions, lag_);
  }

  void charge(SeqId seq, Held held) {
    free_bytes_ += static_cast<std::int64_t>(std::exchange(held_[seq], held).bytes - held.bytes);
  }
  void hold(SeqId seq, int positions) {
    // Only a sequence that grows has windows that lag, and most in the cache never will.
    const std::size_t spared = positions > length(seq) ? 0 : sizes_.lag_bytes(positions, lag_);
    charge(seq, {positions, bytes_for(progress_.checkpoints(seq), positions) - spared});
  }

  void give_back(SeqId seq, int least) {
    const int length = progress_.length(seq);
    if (!sizes_.is_recurrent() && sizes_.keeps_all(length)) return;
    post([=, checkpoints = progress_.checkpoints(seq)](Session& session) {
      session.give_back(seq, length, checkpoints, least);
    });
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
  Retention sizes_;  // with this device's numbers
  int lag_;          // the most positions that a window holds beyond its need
  std::int64_t free_bytes_;
  std::map<SeqId, Held> held_;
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
