#include "backends/reference/reference.h"

#include <algorithm>
#include <map>

#include "backends/reference/forward.h"
#include "base/error.h"
#include "base/system.h"
#include "device/finished_steps.h"
#include "device/flat_runner.h"

namespace pd::reference {
namespace {

constexpr Capacity::Drafts kDrafts = {.step_tokens = 64, .token_cost = 0.1, .exact = true};

class ReferenceRunner : public FlatRunner<float, DType::kF32> {
 public:
  ReferenceRunner(const std::shared_ptr<const Model>& model, const RunnerOptions& options)
      : FlatRunner(model->spec, options.kv_bytes ? options.kv_bytes : available_memory() / 2,
                   [&](std::size_t positions) {
                     return fit_capacity(model->spec, options, positions, 64, kDrafts);
                   }),
        model_(model) {}

  void submit(Step step) override {
    std::vector<ItemResult> results = progress().check(step);
    for (std::size_t i = 0; i < results.size(); ++i) {
      const Item& item = step.items[i];
      if (!results[i].ok()) continue;
      results[i] =
          reserve(item.seq, item.end()) ? run(item, step.layers) : ItemResult::out_of_memory();
    }
    done_.push(std::move(results));
  }

  bool finished() override { return true; }
  std::vector<ItemResult> collect() override { return done_.pop(); }

 private:
  struct Sequence {
    std::map<int, Vector> paused;  // an item's hidden state, by its start
    Token sampled = 0;
  };

  void forget(SeqId seq) override { sequences_.erase(seq); }

  ItemResult run(const Item& item, Range layers) {
    Sequence& sequence = sequences_[item.seq];
    const std::vector<Token> tokens =
        item.tokens.empty() ? std::vector{sequence.sampled} : item.tokens;
    Vector x = layers.begin > 0 ? std::move(sequence.paused.extract(item.start).mapped())
               : model_->part.first_layer > 0 ? item.hidden
                                              : embed(*model_, tokens);
    if (layers.begin == 0 && model_->join)
      x = join(*model_, x, item.hidden.empty() ? Vector(x.size()) : item.hidden);
    progress().advance(item, layers);
    // Guesses go one at a time, so that the states between them are kept.
    for (int first = 0, end = item.size() - item.draft; first < item.size(); first = end++) {
      Item piece = item;
      piece.start += first;
      piece.tokens.assign(tokens.begin() + first, tokens.begin() + end);
      const auto rows = x.begin() + first * spec().hidden;
      Vector own(rows, rows + piece.size() * spec().hidden);
      for (int layer = layers.begin; layer < layers.end; ++layer) {
        run_layer(*model_, layer, piece.tokens, piece.start, own, kv_of(item.seq));
        finish_layer(piece, layer);
      }
      std::ranges::copy(own, rows);
    }
    if (layers.end < spec().layer_count()) {
      sequence.paused[item.start] = x;
    } else if (!model_->part.has_head) {
      return {.hidden = x};
    }
    if (item.outputs == 0) return {};

    x.erase(x.begin(), x.end() - item.outputs * spec().hidden);
    ItemResult result = sample_on_host(item, tokens, logits(*model_, x));
    if (item.want_hidden) result.hidden = final_norm(*model_, x);
    if (!result.tokens.empty()) sequence.sampled = result.tokens.back();
    return result;
  }

  std::shared_ptr<const Model> model_;
  std::map<SeqId, Sequence> sequences_;
  FinishedSteps done_;
};

class ReferenceBackend : public Backend {
 public:
  std::string name() const override { return "reference"; }
  bool uses_host_threads() const override { return false; }
  Features features() const override { return Features::up_to(Feature::kLatentAttention); }
  std::vector<DeviceInfo> devices() const override {
    return {{name(), true, "plain fp32 on one thread, for checking other devices"}};
  }
  std::unique_ptr<Runner> load(std::shared_ptr<const Model> model,
                               const RunnerOptions& options) const override {
    require_features(name(), model->spec, features());
    return std::make_unique<ReferenceRunner>(model, options);
  }
};

}  // namespace
}  // namespace pd::reference

namespace pd {

std::unique_ptr<Backend> make_reference_backend() {
  return std::make_unique<reference::ReferenceBackend>();
}

}  // namespace pd
