#include "backends/coreml/driver.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "backends/coreml/export.h"
#include "backends/coreml/group_pass.h"
#include "base/error.h"
#include "base/system.h"
#include "device/finished_steps.h"
#include "device/flat_runner.h"

namespace pd::coreml {
namespace {

Capacity prefill_capacity(const ModelSpec& spec, const RunnerOptions& options, const Layout& layout,
                          std::size_t positions) {
  // A whole prompt fits one step, so that each package is run over all its chunks in turn.
  Capacity capacity =
      fit_capacity(spec, options, std::min<std::size_t>(positions, layout.context), layout.context);
  capacity.layer_group = layout.layers_per_package;
  capacity.chunk = layout.chunk;
  return capacity;
}

class PrefillRunner : public FlatRunner<Half, DType::kF16> {
 public:
  PrefillRunner(std::shared_ptr<const Model> model, const RunnerOptions& options,
                const Export& exported, CoreMlReports reports, std::unique_ptr<Executor> executor)
      : FlatRunner(model->spec, options.kv_bytes ? options.kv_bytes : available_memory() / 4,
                   [&](std::size_t positions) {
                     return prefill_capacity(model->spec, options, exported.layout, positions);
                   }),
        model_(std::move(model)),
        layout_(exported.layout),
        reports_(std::move(reports)),
        paths_(exported.packages),
        executor_(std::move(executor)) {
    for (std::size_t index = 0; index < paths_.size(); ++index) {
      for (const int past : layout_.pasts)
        executor_->prepare(paths_[index], layout_.function(past));
      function(index, layout_.pasts.front());
    }
  }

  void submit(Step step) override {
    std::vector<ItemResult> results = progress().check(step);
    PrefillStatistics statistics;
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (results[i].ok()) results[i] = run(step.items[i], step.layers, statistics);
    }
    if (statistics.calls > 0) reports_.step(statistics);
    done_.push(std::move(results));
  }

  bool finished() override { return true; }
  std::vector<ItemResult> collect() override { return done_.pop(); }

  void export_kv(SeqId seq, Range tokens, const KvSink& sink) override {
    FlatRunner::export_kv(seq, tokens, [&](KvSlab slab) {
      const std::span numbers(reinterpret_cast<const Half*>(slab.data.get()),
                              slab.bytes() / sizeof(Half));
      if (slab.width > 0 && !std::isfinite(largest_magnitude(numbers)))
        fail("fp16 overflow in the KV that layer {} was handed", slab.layer);
      sink(std::move(slab));
    });
  }

 private:
  using Hidden = std::vector<std::vector<Half>>;  // an item's chunks, as the packages take them

  void forget(SeqId seq) override { paused_.erase(seq); }

  // The larger ones take memory for their past, so they are loaded when a prompt first needs them.
  LoadedPackage& function(std::size_t package, int past) {
    std::unique_ptr<LoadedPackage>& loaded = functions_[{package, past}];
    if (!loaded) loaded = executor_->load(paths_[package], layout_.function(past));
    return *loaded;
  }

  // The largest past may be a chunk short of the context. A chunk then starts right there.
  std::vector<Chunk> chunks_of(const Item& item) const {
    const int latest = layout_.pasts.back();
    std::vector<Chunk> chunks;
    for (int start = item.start; start < item.end(); start = chunks.back().positions().end) {
      int end = std::min(start + layout_.chunk, item.end());
      if (start < latest && end < item.end()) end = std::min(end, latest);
      chunks.emplace_back(layout_, start,
                          std::span(item.tokens).subspan(start - item.start, end - start));
    }
    return chunks;
  }

  // Leaves the layers' states as they were if it throws.
  void run_package(std::size_t index, const Item& item, const std::vector<Chunk>& chunks,
                   Hidden& hidden, PrefillStatistics& statistics) {
    const Range layers = layout_.packages[index];
    const std::span<LayerKv> kv = kv_of(item.seq);
    std::vector<std::vector<float>> states;
    for (int layer = layers.begin; layer < layers.end; ++layer) states.push_back(kv[layer].state);
    try {
      GroupPass pass(*model_, layout_, std::bind_front(&PrefillRunner::function, this, index),
                     layers, kv);
      for (std::size_t i = 0; i < chunks.size(); ++i) pass.run(chunks[i], hidden[i], statistics);
    } catch (const Error&) {
      for (int layer = layers.begin; layer < layers.end; ++layer)
        kv[layer].state = std::move(states[layer - layers.begin]);
      throw;
    }
  }

  ItemResult run(const Item& item, Range layers, PrefillStatistics& statistics) {
    if (item.outputs > 0)
      return ItemResult::failure("this device only prefills; decode on another");
    if (!reserve(item.seq, item.end())) return ItemResult::out_of_memory();
    statistics.tokens += item.size();
    const std::vector<Chunk> chunks = chunks_of(item);
    statistics.padded_tokens += static_cast<int>(chunks.size()) * layout_.chunk - item.size();

    std::map<int, Hidden>& paused = paused_[item.seq];
    // A copy, so that a failure leaves the item as Progress knows it.
    Hidden hidden = layers.begin == 0 ? Hidden() : paused.at(item.start);
    for (std::size_t i = hidden.size(); i < chunks.size(); ++i)
      hidden.push_back(chunks[i].embed(*model_));
    for (int layer = layers.begin; layer < layers.end; ++layer) {
      try {
        if (layer % layout_.layers_per_package == 0 && layer <= layout_.last_layer)
          run_package(layer / layout_.layers_per_package, item, chunks, hidden, statistics);
      } catch (const Error& error) {
        return ItemResult::failure(error.what());
      }
      finish_layer(item, layer);
    }
    progress().advance(item, layers);
    if (layers.end < spec().layer_count()) {
      paused[item.start] = std::move(hidden);
    } else {
      paused.erase(item.start);
    }
    return {};
  }

  std::shared_ptr<const Model> model_;
  Layout layout_;
  CoreMlReports reports_;
  std::vector<std::filesystem::path> paths_;
  std::unique_ptr<Executor> executor_;
  std::map<std::pair<std::size_t, int>, std::unique_ptr<LoadedPackage>> functions_;
  std::map<SeqId, std::map<int, Hidden>> paused_;  // by the item's start
  FinishedSteps done_;
};

}  // namespace

std::unique_ptr<Runner> make_prefill_runner(std::shared_ptr<const Model> model,
                                            const RunnerOptions& runner_options,
                                            const CoreMlOptions& options,
                                            std::unique_ptr<Executor> executor) {
  const Export exported = cached_export(*model, options);
  return std::make_unique<PrefillRunner>(std::move(model), runner_options, exported,
                                         options.reports, std::move(executor));
}

}  // namespace pd::coreml
