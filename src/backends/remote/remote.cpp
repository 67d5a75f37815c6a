#include "backends/remote/remote.h"

#include <algorithm>
#include <climits>
#include <deque>
#include <map>

#include "backends/remote/pull.h"

namespace pd::remote {
namespace {

using namespace std::chrono_literals;

// So many that the worker's scheduler, and not our queue, decides whose prompt is read next.
constexpr int kSteps = 64;

// It remembers tokens, not KV: the worker has a prefix cache of its own.
class RemoteRunner : public Runner {
 public:
  RemoteRunner(std::shared_ptr<const Model> model, const RunnerOptions& options,
               std::shared_ptr<Peer> peer)
      : model_(std::move(model)), peer_(std::move(peer)) {
    peer_->connect(model_);
    const int context = peer_->status().context;
    capacity_ = fit_capacity(model_->spec, options, context > 0 ? context : INT_MAX, INT_MAX);
    capacity_.layer_group = model_->spec.layer_count();
    capacity_.holds_kv = false;
    capacity_.steps = kSteps;
  }

  Capacity capacity() const override { return capacity_; }
  std::size_t free_kv_bytes() const override { return 0; }

  void open(SeqId seq, std::optional<Prefix> from) override {
    if (sequences_.contains(seq)) fail("sequence {} is already open", seq);
    sequences_[seq] = from ? first_tokens(from->seq, from->length) : std::vector<Token>();
  }
  bool reserve(SeqId /*seq*/, int /*length*/) override { return true; }
  int length(SeqId seq) const override { return static_cast<int>(tokens_of(seq).size()); }
  void set_checkpoints(SeqId /*seq*/, const Positions& /*positions*/) override {}
  int resumable(SeqId seq, int wanted) const override { return std::min(wanted, length(seq)); }
  void truncate(SeqId seq, int length) override { sequences_[seq] = first_tokens(seq, length); }

  // The worker stops when its connection closes.
  void close(SeqId seq) override {
    sequences_.erase(seq);
    for (std::vector<Fetch>& step : steps_) {
      for (Fetch& fetch : step) {
        if (fetch.seq == seq && !fetch.result)
          fetch.end(ItemResult::failure("the sequence is closed"));
      }
    }
  }

  void submit(Step step) override {
    if (step.layers != Range{0, model_->spec.layer_count()})
      fail("a remote worker runs all layers at once");
    std::vector<Fetch> fetches;
    for (Item& item : step.items) {
      Fetch& fetch = fetches.emplace_back(item.seq);
      try {
        fetch.wanted = wanted_by(std::move(item));
      } catch (const Error& error) {
        fetch.end(ItemResult::failure(error.what()));
      }
    }
    steps_.push_back(std::move(fetches));
  }

  bool finished() override {
    advance(0ms);
    ready_ = 0;
    for (int index = 0; index < std::ssize(steps_); ++index) {
      if (!is_done(steps_[index]) || must_follow(index)) continue;
      ready_ = index;
      return true;
    }
    return false;
  }

  int overtaken() const override { return ready_; }

  std::vector<ItemResult> collect() override {
    if (steps_.empty()) fail("there is no step to collect");
    const int index = std::exchange(ready_, 0);
    while (!is_done(steps_[index])) advance(1ms);
    std::vector<ItemResult> results;
    for (Fetch& fetch : steps_[index]) results.push_back(std::move(*fetch.result));
    steps_.erase(steps_.begin() + index);
    return results;
  }

  void export_kv(SeqId /*seq*/, Range /*tokens*/, const KvSink& /*sink*/) override {
    fail("a remote worker's KV comes only through a tee");
  }
  bool import_kv(SeqId /*seq*/, const KvSlab& /*slab*/) override {
    fail("a remote worker takes tokens, not KV");
  }

 private:
  struct Fetch {
    explicit Fetch(SeqId sequence) : seq(sequence) {}
    void end(ItemResult outcome) {
      result = std::move(outcome);
      pull.reset();
    }

    SeqId seq;
    Wanted wanted;  // until the pull begins
    std::unique_ptr<Pull> pull;
    std::optional<ItemResult> result;
  };

  const std::vector<Token>& tokens_of(SeqId seq) const {
    if (!sequences_.contains(seq)) fail("sequence {} is not open", seq);
    return sequences_.at(seq);
  }

  std::vector<Token> first_tokens(SeqId seq, int count) const {
    const std::vector<Token>& tokens = tokens_of(seq);
    if (count < 0 || count > tokens.size()) fail("sequence {} has no {} positions", seq, count);
    return {tokens.begin(), tokens.begin() + count};
  }

  Wanted wanted_by(Item item) {
    if (item.outputs > 0 || item.tokens.empty())
      fail("this device only prefills; decode on another");
    const std::vector<Token>& known = tokens_of(item.seq);
    std::vector<Token> tokens = item.history.empty() ? known : item.history;
    if (tokens.size() != item.start)
      fail("the tokens before position {} are not known", item.start);
    tokens.insert(tokens.end(), item.tokens.begin(), item.tokens.end());
    sequences_[item.seq] = tokens;
    Positions stops(item.tee_stops.begin(), item.tee_stops.lower_bound(item.end()));
    stops.insert(item.end());
    return {std::move(tokens),   item.start,    Retention(model_->spec),    std::move(item.ticket),
            std::move(item.tee), item.by_layer, std::move(item.cache_salt), std::move(stops)};
  }

  static bool is_done(const std::vector<Fetch>& step) {
    return std::ranges::all_of(step, [](const Fetch& fetch) { return fetch.result.has_value(); });
  }

  // Whether an older step has one of this one's sequences.
  bool must_follow(int index) const {
    return std::any_of(steps_.begin(), steps_.begin() + index, [&](const auto& older) {
      return std::ranges::find_first_of(older, steps_[index], {}, &Fetch::seq, &Fetch::seq) !=
             older.end();
    });
  }

  // Pulls run side by side, but one sequence's in turn.
  void advance(std::chrono::milliseconds patience) {
    if (steps_.empty()) fail("there is no step to collect");
    network_.advance(patience);
    std::vector<SeqId> busy;
    for (std::vector<Fetch>& step : steps_) {
      for (Fetch& fetch : step) {
        if (!fetch.result && (fetch.pull || std::ranges::count(busy, fetch.seq) == 0))
          advance(fetch);
        if (!fetch.result) busy.push_back(fetch.seq);
      }
    }
  }

  void advance(Fetch& fetch) {
    try {
      if (!fetch.pull) {
        // A ticket is fresher news of the worker than ours.
        const std::string trouble = peer_->status().trouble;
        if (!trouble.empty() && !fetch.wanted.ticket) throw Error(trouble);
        fetch.pull = std::make_unique<Pull>(network_, *peer_, std::move(fetch.wanted));
      }
      if (fetch.pull->ended()) fetch.end({.remote = fetch.pull->work()});
    } catch (const std::exception& error) {
      if (dynamic_cast<const Away*>(&error) || dynamic_cast<const Unsuitable*>(&error)) {
        peer_->report_trouble(error.what());
      }
      fetch.end(ItemResult::failure(error.what()));
    }
  }

  std::shared_ptr<const Model> model_;
  std::shared_ptr<Peer> peer_;
  Capacity capacity_;
  std::map<SeqId, std::vector<Token>> sequences_;
  Network network_;
  std::deque<std::vector<Fetch>> steps_;
  int ready_ = 0;  // the step that collect gives
};

class RemoteBackend : public Backend {
 public:
  explicit RemoteBackend(std::shared_ptr<Peer> peer) : peer_(std::move(peer)) {}

  std::string name() const override { return "remote"; }
  bool uses_host_threads() const override { return false; }
  bool decodes() const override { return false; }
  Features features() const override { return Features::all(); }
  std::vector<DeviceInfo> devices() const override {
    return {{peer_->address().url, true, "another pd-engine"}};
  }
  std::unique_ptr<Runner> load(std::shared_ptr<const Model> model,
                               const RunnerOptions& options) const override {
    return std::make_unique<RemoteRunner>(std::move(model), options, peer_);
  }

 private:
  std::shared_ptr<Peer> peer_;
};

}  // namespace
}  // namespace pd::remote

namespace pd {

std::unique_ptr<Backend> make_remote_backend(std::shared_ptr<remote::Peer> peer) {
  return std::make_unique<remote::RemoteBackend>(std::move(peer));
}

}  // namespace pd
