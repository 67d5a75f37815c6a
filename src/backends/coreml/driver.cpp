#include "backends/coreml/driver.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>

#include "backends/coreml/export.h"
#include "backends/coreml/group_pass.h"
#include "base/error.h"
#include "base/system.h"
#include "device/progress.h"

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

class PrefillRunner : public Runner {
 public:
  PrefillRunner(std::shared_ptr<const Model> model, const RunnerOptions& options,
                const Export& exported, CoreMlReports reports, std::unique_ptr<Executor> executor)
      : model_(std::move(model)),
        spec_(model_->spec),
        layout_(exported.layout),
        reports_(std::move(reports)),
        executor_(std::move(executor)),
        free_positions_((options.kv_bytes ? options.kv_bytes : available_memory() / 4) /
                        position_bytes()),
        progress_(spec_, prefill_capacity(spec_, options, layout_, free_positions_)) {
    for (const std::filesystem::path& path : exported.packages)
      packages_.push_back(executor_->load(path));
  }

  Capacity capacity() const override { return progress_.capacity(); }
  std::size_t free_kv_bytes() const override { return free_positions_ * position_bytes(); }

  void open(SeqId seq, std::optional<Prefix> from) override {
    progress_.open(seq, from);
    std::vector<LayerKv>& kv = sequences_[seq].kv;
    kv.resize(spec_.layers);
    for (int layer = 0; from && layer < spec_.layers; ++layer) {
      const LayerKv& source = sequences_.at(from->seq).kv[layer];
      kv[layer].keys.assign(source.keys.data(), source.keys.data() + offset(from->length));
      kv[layer].values.assign(source.values.data(), source.values.data() + offset(from->length));
    }
  }

  // A prefix is charged for when the sequence first grows, so that open cannot run out.
  bool reserve(SeqId seq, int length) override {
    if (length <= progress_.length(seq)) return true;
    int& reserved = sequences_.at(seq).reserved;
    const std::size_t more = std::max(length - reserved, 0);
    if (more > free_positions_) return false;
    free_positions_ -= more;
    reserved += static_cast<int>(more);
    return true;
  }

  int length(SeqId seq) const override { return progress_.length(seq); }

  void truncate(SeqId seq, int length) override {
    progress_.truncate(seq, length);
    Sequence& sequence = sequences_.at(seq);
    for (LayerKv& kv : sequence.kv) {
      kv.keys.resize(offset(length));
      kv.values.resize(offset(length));
    }
    free_positions_ += std::max(sequence.reserved - length, 0);
    sequence.reserved = std::min(sequence.reserved, length);
    sequence.paused.clear();
  }

  void close(SeqId seq) override {
    if (sequences_.contains(seq)) free_positions_ += sequences_.at(seq).reserved;
    sequences_.erase(seq);
    progress_.close(seq);
  }

  void submit(Step step) override {
    std::vector<ItemResult> results = progress_.check(step);
    PrefillStatistics statistics;
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (results[i].ok()) results[i] = run(step.items[i], step.layers, statistics);
    }
    if (statistics.calls > 0) reports_.step(statistics);
    done_.push_back(std::move(results));
  }

  bool finished() override { return true; }

  std::vector<ItemResult> collect() override {
    if (done_.empty()) fail("there is no step to collect");
    std::vector<ItemResult> results = std::move(done_.front());
    done_.pop_front();
    return results;
  }

  void export_kv(SeqId seq, Range tokens, const KvSink& sink) override {
    progress_.check_export(seq, tokens);
    if (tokens.empty()) return;
    for (int layer = 0; layer < spec_.layers; ++layer) {
      KvSlab slab = slab_of(seq, layer, tokens);
      const std::span numbers(reinterpret_cast<const Half*>(slab.data.get()),
                              slab.bytes() / sizeof(Half));
      if (!std::isfinite(largest_magnitude(numbers)))
        fail("fp16 overflow in the KV that layer {} was handed", layer);
      sink(std::move(slab));
    }
  }

  bool import_kv(SeqId seq, const KvSlab& slab) override {
    progress_.check_import(seq, slab);
    if (!reserve(seq, slab.tokens.end)) return false;
    LayerKv& kv = sequences_.at(seq).kv[slab.layer];
    const auto [begin, end] = slab.tokens;
    kv.keys.resize(offset(end));
    kv.values.resize(offset(end));
    convert(slab.key(begin), slab.type, &kv.keys[offset(begin)], DType::kF16, offset(end - begin));
    convert(slab.value(begin), slab.type, &kv.values[offset(begin)], DType::kF16,
            offset(end - begin));
    progress_.advance(seq, slab);
    return true;
  }

 private:
  using Hidden = std::vector<std::vector<Half>>;  // an item's chunks, as the packages take them

  struct Sequence {
    std::vector<LayerKv> kv;       // [layers]
    std::map<int, Hidden> paused;  // by the item's start
    int reserved = 0;
  };

  std::size_t offset(int position) const {
    return static_cast<std::size_t>(position) * spec_.kv_dim();
  }
  std::size_t position_bytes() const { return 2 * sizeof(Half) * offset(spec_.layers); }

  KvSlab slab_of(SeqId seq, int layer, Range tokens) const {
    const LayerKv& kv = sequences_.at(seq).kv[layer];
    KvSlab slab = KvSlab::allocate(layer, tokens, DType::kF16, spec_.kv_dim());
    const auto [begin, end] = tokens;
    convert(&kv.keys[offset(begin)], DType::kF16, slab.key(begin), slab.type, offset(end - begin));
    convert(&kv.values[offset(begin)], DType::kF16, slab.value(begin), slab.type,
            offset(end - begin));
    return slab;
  }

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

    Sequence& sequence = sequences_.at(item.seq);
    const std::vector<Chunk> chunks = chunks_of(item);
    // A copy, so that a failure leaves the item as Progress knows it.
    Hidden hidden = layers.begin == 0 ? embed(item) : sequence.paused.at(item.start);
    for (int first = layers.begin; first < layers.end; first += layout_.layers_per_package) {
      const int index = first / layout_.layers_per_package;
      const Range group = layout_.packages[index];
      try {
        GroupPass pass(spec_, layout_, *packages_[index], group, sequence.kv, item.start);
        for (std::size_t i = 0; i < chunks.size(); ++i) pass.run(chunks[i], hidden[i], statistics);
      } catch (const Error& error) {
        return ItemResult::failure(error.what());
      }
      for (int layer = group.begin; item.tee && layer < group.end; ++layer) {
        item.tee(slab_of(item.seq, layer, {item.start, item.end()}));
      }
    }
    progress_.advance(item, layers);
    if (layers.end < spec_.layers) {
      sequence.paused[item.start] = std::move(hidden);
    } else {
      sequence.paused.erase(item.start);
    }
    return {};
  }

  std::shared_ptr<const Model> model_;
  const ModelSpec& spec_;
  Layout layout_;
  CoreMlReports reports_;
  std::unique_ptr<Executor> executor_;
  std::vector<std::unique_ptr<LoadedPackage>> packages_;
  std::size_t free_positions_;
  Progress progress_;
  std::map<SeqId, Sequence> sequences_;
  std::deque<std::vector<ItemResult>> done_;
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
