#include "backends/reference/reference.h"

#include <algorithm>
#include <deque>
#include <map>

#include "backends/reference/forward.h"
#include "base/error.h"
#include "base/system.h"
#include "device/progress.h"

namespace pd::reference {
namespace {

class ReferenceRunner : public Runner {
 public:
  ReferenceRunner(std::shared_ptr<const Model> model, const RunnerOptions& options)
      : model_(std::move(model)),
        spec_(model_->spec),
        free_positions_((options.kv_bytes ? options.kv_bytes : available_memory() / 2) /
                        position_bytes()),
        progress_(spec_, fit_capacity(spec_, options, free_positions_, 64)) {}

  Capacity capacity() const override { return progress_.capacity(); }
  std::size_t free_kv_bytes() const override { return free_positions_ * position_bytes(); }

  void open(SeqId seq, std::optional<Prefix> from) override {
    progress_.open(seq, from);
    sequences_[seq].kv = from ? sequences_.at(from->seq).kv : std::vector<LayerKv>(spec_.layers);
    truncate(seq, progress_.length(seq));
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
    if (sequences_.contains(seq)) truncate(seq, 0);
    sequences_.erase(seq);
    progress_.close(seq);
  }

  void submit(Step step) override {
    std::vector<ItemResult> results = progress_.check(step);
    for (std::size_t i = 0; i < results.size(); ++i) {
      const Item& item = step.items[i];
      if (!results[i].ok()) continue;
      results[i] =
          reserve(item.seq, item.end()) ? run(item, step.layers) : ItemResult::out_of_memory();
    }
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
    for (int layer = 0; layer < spec_.layers; ++layer) sink(slab_of(seq, layer, tokens));
  }

  bool import_kv(SeqId seq, const KvSlab& slab) override {
    progress_.check_import(seq, slab);
    if (!reserve(seq, slab.tokens.end)) return false;
    LayerKv& kv = sequences_.at(seq).kv[slab.layer];
    const auto [begin, end] = slab.tokens;
    kv.keys.resize(offset(end));
    kv.values.resize(offset(end));
    convert(slab.key(begin), slab.type, &kv.keys[offset(begin)], DType::kF32, offset(end - begin));
    convert(slab.value(begin), slab.type, &kv.values[offset(begin)], DType::kF32,
            offset(end - begin));
    progress_.advance(seq, slab);
    return true;
  }

 private:
  struct Sequence {
    std::vector<LayerKv> kv;       // [layers]
    std::map<int, Vector> paused;  // an item's hidden state, by its start
    Token sampled = 0;
    int reserved = 0;
  };

  std::size_t offset(int position) const {
    return static_cast<std::size_t>(position) * spec_.kv_dim();
  }
  std::size_t position_bytes() const { return 2 * sizeof(float) * offset(spec_.layers); }

  KvSlab slab_of(SeqId seq, int layer, Range tokens) const {
    const LayerKv& kv = sequences_.at(seq).kv[layer];
    KvSlab slab = KvSlab::allocate(layer, tokens, DType::kF32, spec_.kv_dim());
    const auto [begin, end] = tokens;
    convert(&kv.keys[offset(begin)], DType::kF32, slab.key(begin), slab.type, offset(end - begin));
    convert(&kv.values[offset(begin)], DType::kF32, slab.value(begin), slab.type,
            offset(end - begin));
    return slab;
  }

  ItemResult run(const Item& item, Range layers) {
    Sequence& sequence = sequences_.at(item.seq);
    const std::vector<Token> tokens =
        item.tokens.empty() ? std::vector{sequence.sampled} : item.tokens;
    Vector x = layers.begin == 0 ? embed(*model_, tokens)
                                 : std::move(sequence.paused.extract(item.start).mapped());
    for (int layer = layers.begin; layer < layers.end; ++layer) {
      run_layer(*model_, layer, x, sequence.kv[layer]);
      if (item.tee) item.tee(slab_of(item.seq, layer, {item.start, item.end()}));
    }
    progress_.advance(item, layers);
    if (layers.end < spec_.layers) sequence.paused[item.start] = x;
    if (item.outputs == 0) return {};

    x.erase(x.begin(), x.end() - item.outputs * spec_.hidden);
    ItemResult result = sample_on_host(item, tokens, logits(*model_, x));
    if (!result.tokens.empty()) sequence.sampled = result.tokens.back();
    return result;
  }

  std::shared_ptr<const Model> model_;
  const ModelSpec& spec_;
  std::size_t free_positions_;
  Progress progress_;
  std::map<SeqId, Sequence> sequences_;
  std::deque<std::vector<ItemResult>> done_;
};

class ReferenceBackend : public Backend {
 public:
  std::string name() const override { return "reference"; }
  bool uses_host_threads() const override { return false; }
  std::vector<DeviceInfo> devices() const override {
    return {{name(), true, "plain fp32 on one thread, for checking other devices"}};
  }
  std::unique_ptr<Runner> load(std::shared_ptr<const Model> model,
                               const RunnerOptions& options) const override {
    return std::make_unique<ReferenceRunner>(std::move(model), options);
  }
};

}  // namespace
}  // namespace pd::reference

namespace pd {

std::unique_ptr<Backend> make_reference_backend() {
  return std::make_unique<reference::ReferenceBackend>();
}

}  // namespace pd
