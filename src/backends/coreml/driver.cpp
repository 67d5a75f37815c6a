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
        executor_(std::move(executor)) {
    for (const std::filesystem::path& path : exported.packages)
      packages_.push_back(executor_->load(path));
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
      if (!std::isfinite(largest_magnitude(numbers)))
        fail("fp16 overflow in the KV that layer {} was handed", slab.layer);
      sink(std::move(slab));
    });
  }

 private:
  using Hidden = std::vector<std::vector<Half>>;  // an item's chunks, as the packages take them

  void forget(SeqId seq) override { paused_.erase(seq); }

  std::vector<Chunk> chunks_of(const Item& item) const {
    std::vector<Chunk> chunks;
    for (int start = item.start; start < item.end(); start += layout_.chunk) {
      chunks.emplace_back(layout_, Range{start, std::min(start + layout_.chunk, item.end())});
    }
    return chunks;
  }

  Hidden embed(const Item& item) const {
    Hidden hidden;
    for (const Chunk& chunk : chunks_of(item)) {
      const Range positions = chunk.positions();
      const auto tokens =
          std::span(item.tokens).subspan(positions.begin - item.start, positions.size());
      hidden.push_back(chunk.embed(model_->embedding, tokens));
    }
    return hidden;
  }

  ItemResult run(const Item& item, Range layers, PrefillStatistics& statistics) {
    if (item.outputs > 0)
      return ItemResult::failure("this device only prefills; decode on another");
    if (!reserve(item.seq, item.end())) return ItemResult::out_of_memory();
    statistics.tokens += item.size();
    statistics.padded_tokens += round_up(item.size(), layout_.chunk) - item.size();

    std::map<int, Hidden>& paused = paused_[item.seq];
    const std::vector<Chunk> chunks = chunks_of(item);
    // A copy, so that a failure leaves the item as Progress knows it.
    Hidden hidden = layers.begin == 0 ? embed(item) : paused.at(item.start);
    for (int first = layers.begin; first < layers.end; first += layout_.layers_per_package) {
      const int index = first / layout_.layers_per_package;
      const Range group = layout_.packages[index];
      try {
        GroupPass pass(spec(), layout_, *packages_[index], group, kv_of(item.seq), item.start);
        for (std::size_t i = 0; i < chunks.size(); ++i) pass.run(chunks[i], hidden[i], statistics);
      } catch (const Error& error) {
        return ItemResult::failure(error.what());
      }
      for (int layer = group.begin; layer < group.end; ++layer) finish_layer(item, layer);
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
  std::unique_ptr<Executor> executor_;
  std::vector<std::unique_ptr<LoadedPackage>> packages_;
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
