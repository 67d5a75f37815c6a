#include "backends/cpu/cpu.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <new>

#include "backends/cpu/forward.h"
#include "base/error.h"
#include "base/system.h"
#include "device/finished_steps.h"
#include "device/paged_runner.h"

namespace pd::cpu {
namespace {

// Enough tokens to hide the widening of the weights, few enough to stay in the caches.
constexpr int kStepTokens = 256;

// Pages are aligned by hand. glibc's aligned_alloc may not reuse a freed block of the same size,
// so each page that was copied and dropped would stay as a hole.
class HostMemory : public KvMemory {
 public:
  std::byte* allocate(std::size_t bytes) override {
    constexpr std::size_t kAlignment = 64;
    std::size_t room = bytes + kAlignment;
    Block block(new (std::nothrow) std::byte[room]);
    if (!block) return nullptr;
    void* start = block.get();
    auto* page = static_cast<std::byte*>(std::align(kAlignment, bytes, start, room));
    blocks_[page] = std::move(block);
    return page;
  }

  void free(std::byte* block, std::size_t /*bytes*/) override { blocks_.erase(block); }
  void copy(const std::byte* from, std::byte* to, std::size_t bytes) override {
    std::copy_n(from, bytes, to);
  }
  void zero(std::byte* block, std::size_t bytes) override {
    std::fill_n(block, bytes, std::byte());
  }

 private:
  using Block = std::unique_ptr<std::byte[]>;

  std::map<std::byte*, Block> blocks_;  // by the page within
};

// Half of what is free beside the weights, since a second runner may want as much. Weights that do
// not fit are paged from their file, and KV still gets a share.
std::size_t spare_memory(const Weights& weights) {
  const std::size_t free = available_memory();
  const std::size_t all = weights.model().bytes();
  const std::size_t mapped = all - std::min(all, weights.packed_bytes());
  return std::max((free - std::min(free, mapped)) / 2, free / 8);
}

// The matrix unit rounds plain weights in its own way, so drafts stay too short for it.
Capacity::Drafts drafts_for(const Model& model, const Kernels& kernels) {
  const auto is_plain = [](const Matrix* matrix) {
    return !matrix->quantised && matrix->type != DType::kF32;
  };
  const auto has_plain = [&](const LayerWeights& w) {
    return std::ranges::any_of(w.matrices(), is_plain);
  };
  const bool limited =
      kernels.matrix && (is_plain(&model.head) || std::ranges::any_of(model.layers, has_plain));
  return {.step_tokens = limited ? kMatrixStreamTokens - 1 : kStepTokens,
          .token_cost = 0.1,
          .exact = true};
}

// A step runs within submit: the caller's thread is one of the pool's.
class CpuRunner : public PagedRunner {
 public:
  CpuRunner(const std::shared_ptr<const Model>& model, std::shared_ptr<const Weights> weights,
            const RunnerOptions& options, const Kernels& kernels)
      : PagedRunner(model, options, std::make_unique<HostMemory>(),
                    KvLayout(model->spec).page_bytes(), spare_memory(*weights), kStepTokens,
                    drafts_for(*model, kernels)),
        spec_(model->spec),
        layout_(spec_),
        forward_(std::move(weights), kernels, options.threads) {}

  bool finished() override { return true; }
  std::vector<ItemResult> collect() override { return done_.pop(); }

 private:
  struct Sequence {
    Token sampled = 0;
    std::map<int, std::vector<float>> paused;  // an item's hidden state, by its start
  };

  void launch(Step step, std::vector<ItemResult> results) override {
    merge_results(results, run(step.items, step.layers));
    done_.push(std::move(results));
  }

  KvSlab read_kv(SeqId seq, const KvSlab& outline) override {
    if (outline.width > 0) {
      return layout_.load(layout_.table(memory_of(seq), outline.layer), outline.layer,
                          outline.tokens);
    }
    const KvSlab slab = outline.allocated(DType::kF32);
    std::copy_n(state_for(seq, slab), slab.bytes(), slab.data.get());
    return slab;
  }

  void write_kv(SeqId seq, const KvSlab& slab) override {
    if (slab.state_size > 0) {
      std::copy_n(slab.data.get(), slab.bytes(), state_for(seq, slab));
    } else if (!forward_.store_kv(layout_.table(memory_of(seq), slab.layer), slab)) {
      throw Error(ItemResult::not_finite().error);
    }
  }

  void forget(SeqId seq) override { sequences_.erase(seq); }

  std::vector<ItemResult> run(std::span<Item> items, Range layers) {
    if (items.empty()) return {};
    std::vector<Segment> segments;
    for (Item& item : items) {
      if (item.tokens.empty()) item.tokens = {sequences_[item.seq].sampled};
      if (model().join) item.hidden.resize(item.tokens.size() * spec_.hidden);
      segments.push_back({.memory = &memory_of(item.seq),
                          .positions = {item.start, item.end()},
                          .tokens = item.tokens,
                          .outputs = item.outputs,
                          .draft = item.draft,
                          .hidden = item.hidden});
    }
    float* hidden = forward_.begin(segments, layers);
    if (layers.begin > 0 || model().part.first_layer > 0) resume(items, layers, hidden);
    for (int layer = layers.begin; layer < layers.end; ++layer) {
      forward_.run_layer(layer);
      for (const Item& item : items) feed_tee(item, layer);
    }

    std::span<const float> logits;
    const bool samples = layers.end == spec_.layer_count() && model().part.has_head;
    if (samples) logits = forward_.logits();
    std::vector<ItemResult> results;
    Range outputs;
    for (const Item& item : items) {
      const std::size_t count = static_cast<std::size_t>(item.outputs) * spec_.logit_count();
      results.push_back(forward_.kv_is_finite(static_cast<int>(results.size()))
                            ? sample_on_host(item, item.tokens, logits.first(count))
                            : ItemResult::not_finite());
      logits = logits.subspan(count);
      outputs = {outputs.end, outputs.end + item.outputs};
      if (item.want_hidden) results.back().hidden = forward_.normed(outputs);
      if (!samples) {
        std::vector<float>& kept = layers.end == spec_.layer_count()
                                       ? results.back().hidden
                                       : sequences_[item.seq].paused[item.start];
        kept.assign(hidden, hidden + item.tokens.size() * spec_.hidden);
        hidden += kept.size();
      }
      if (!results.back().tokens.empty())
        sequences_[item.seq].sampled = results.back().tokens.back();
    }
    return results;
  }

  void resume(std::span<const Item> items, Range layers, float* hidden) {
    for (const Item& item : items) {
      const auto paused = sequences_[item.seq].paused.extract(item.start);
      hidden = std::ranges::copy(layers.begin > 0 ? paused.mapped() : item.hidden, hidden).out;
    }
  }

  const ModelSpec& spec_;
  KvLayout layout_;
  Forward forward_;
  std::map<SeqId, Sequence> sequences_;
  FinishedSteps done_;
};

class CpuBackend : public Backend {
 public:
  explicit CpuBackend(const Kernels& kernels) : kernels_(kernels) {}

  std::string name() const override { return "cpu"; }
  bool uses_host_threads() const override { return true; }
  Features features() const override { return Features::up_to(Feature::kLatentAttention); }
  std::vector<DeviceInfo> devices() const override {
    return {{name(), true,
             fmt::format("{} kernels, {} cores, {} free", kernels_.name, usable_cores(),
                         format_bytes(available_memory()))}};
  }
  std::unique_ptr<Runner> load(std::shared_ptr<const Model> model,
                               const RunnerOptions& options) const override {
    require_features(name(), model->spec, features());
    return std::make_unique<CpuRunner>(model, weights_of(model, options.threads), options,
                                       kernels_);
  }

 private:
  std::shared_ptr<const Weights> weights_of(const std::shared_ptr<const Model>& model,
                                            int threads) const {
    const std::lock_guard lock(mutex_);
    std::erase_if(loaded_, [](const auto& one) { return one.expired(); });
    std::shared_ptr<const Weights> target;
    for (const auto& one : loaded_) {
      std::shared_ptr<const Weights> weights = one.lock();
      if (weights && &weights->model() == model.get()) return weights;
      if (weights && weights->model().prediction_head == model) target = weights;
    }
    auto weights = std::make_shared<const Weights>(model, kernels_.lanes, threads, target);
    loaded_.push_back(weights);
    return weights;
  }

  Kernels kernels_;
  mutable std::mutex mutex_;
  mutable std::vector<std::weak_ptr<const Weights>> loaded_;
};

}  // namespace
}  // namespace pd::cpu

namespace pd {

std::vector<std::string> cpu_instruction_sets() {
  std::vector<std::string> names;
  for (const cpu::Kernels& kernels : cpu::supported_kernels()) names.emplace_back(kernels.name);
  return names;
}

std::unique_ptr<Backend> make_cpu_backend(const std::string& instruction_set) {
  for (const cpu::Kernels& kernels : cpu::supported_kernels()) {
    if (instruction_set.empty() || kernels.name == instruction_set) {
      return std::make_unique<cpu::CpuBackend>(kernels);
    }
  }
  fail<UsageError>("this processor has no {:?} kernels; use one of {}", instruction_set,
                   fmt::join(cpu_instruction_sets(), ", "));
}

}  // namespace pd
