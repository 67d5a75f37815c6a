#pragma once

#include <atomic>
#include <cstring>
#include <deque>
#include <functional>
#include <map>

#include "base/error.h"
#include "device/progress.h"
#include "support/specs.h"

namespace pd::test {

inline constexpr int kFakeLayers = 5;
inline constexpr int kFakeVocab = 1000;
inline const ModelSpec kFakeSpec =
    test::plain_spec({.vocab = kFakeVocab, .layers = kFakeLayers, .kv_heads = 1, .head_dim = 2});
inline const std::size_t kFakePositionBytes = kFakeSpec.position_bytes();

// Shared with the test, which may outlive the runner.
struct FakeDevice {
  int positions = 100000;  // its memory
  int context = 200;
  int step_tokens = 16;
  int layer_group = 1;
  // Asked before each step, each slab sent and each slab received; true makes it fail.
  std::function<bool()> step_fails = [] { return false; };
  std::function<bool()> loses_slab = [] { return false; };
  std::function<bool()> import_fails = [] { return false; };

  std::function<void(const Step&)> on_step = [](const Step&) {};

  std::atomic<int> tokens_run = 0;
  std::atomic<int> widest_batch = 0;
  std::atomic<int> positions_left_held = 0;  // once the runner is gone; an empty sequence counts 1
};

// Its KV is a hash of the token, the layer and the KV before, and its samples are a hash of all
// layers' KV. So one wrong, missing or misplaced position changes every later token.
class FakeRunner : public Runner {
 public:
  explicit FakeRunner(FakeDevice& device)
      : device_(device),
        progress_(kFakeSpec,
                  {device.context, device.step_tokens, device.step_tokens, device.layer_group}) {}
  ~FakeRunner() override {
    for (const auto& [seq, sequence] : sequences_)
      device_.positions_left_held += std::max(sequence.reserved, 1);
  }

  Capacity capacity() const override { return progress_.capacity(); }
  std::size_t free_kv_bytes() const override { return free_positions() * kFakePositionBytes; }

  void open(SeqId seq, std::optional<Prefix> from) override {
    progress_.open(seq, from);
    sequences_[seq].kv = from ? sequences_.at(from->seq).kv : Kv(kFakeLayers);
    truncate(seq, length(seq));
    sequences_[seq].reserved = length(seq);  // as if it shared nothing, so it may overdraw
  }
  bool reserve(SeqId seq, int length) override {
    int& reserved = sequences_.at(seq).reserved;
    if (length - reserved > free_positions()) return false;
    reserved = std::max(reserved, length);
    return true;
  }
  int length(SeqId seq) const override { return progress_.length(seq); }
  void set_checkpoints(SeqId seq, const Positions& positions) override {
    progress_.set_checkpoints(seq, positions);
  }
  int resumable(SeqId seq, int wanted) const override { return progress_.resumable(seq, wanted); }
  void truncate(SeqId seq, int length) override {
    progress_.truncate(seq, length);
    for (auto& layer : sequences_.at(seq).kv) layer.resize(length);
  }
  void close(SeqId seq) override {
    progress_.close(seq);
    sequences_.erase(seq);
  }

  void submit(Step step) override {
    if (done_.size() >= capacity().steps) fail("too many steps in flight");
    device_.on_step(step);
    if (device_.step_fails()) fail("the device caught fire");
    std::vector<ItemResult> results = progress_.check(step);
    device_.widest_batch = std::max<int>(device_.widest_batch, std::ssize(results));
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (results[i].ok()) results[i] = run(step.items[i], step.layers);
    }
    done_.push_back(std::move(results));
  }
  // Slow to admit it, as a real device is.
  bool finished() override { return ++polls_ % 3 == 0; }
  std::vector<ItemResult> collect() override {
    std::vector<ItemResult> results = std::move(done_.front());
    done_.pop_front();
    return results;
  }

  void export_kv(SeqId seq, Range tokens, const KvSink& sink) override {
    for (const KvSlab& one : progress_.outline_export(seq, tokens))
      send(seq, one.layer, tokens, sink);
  }
  bool import_kv(SeqId seq, const KvSlab& slab) override {
    progress_.check_import(seq, slab);
    if (device_.import_fails()) fail("the slab was damaged");
    if (!reserve(seq, slab.tokens.end)) return false;
    std::vector<std::uint64_t>& layer = sequences_.at(seq).kv[slab.layer];
    layer.resize(slab.tokens.end);
    std::memcpy(&layer[slab.tokens.begin], slab.data.get(), slab.bytes() / 2);
    progress_.advance(seq, slab);
    return true;
  }

 private:
  using Kv = std::vector<std::vector<std::uint64_t>>;  // [layers][positions]
  struct Sequence {
    Kv kv;
    int reserved = 0;
    Token sampled = 0;
  };

  int free_positions() const {
    int free = device_.positions;
    for (const auto& [seq, sequence] : sequences_) free -= sequence.reserved;
    return std::max(free, 0);
  }

  void send(SeqId seq, int layer, Range tokens, const KvSink& sink) {
    const KvSlab slab = KvSlab::allocate(layer, tokens, DType::kF32, 2);
    std::memcpy(slab.data.get(), &sequences_.at(seq).kv[layer][tokens.begin], slab.bytes() / 2);
    if (!device_.loses_slab()) sink(slab);
  }

  ItemResult run(const Item& item, Range layers) {
    if (!reserve(item.seq, item.end())) return ItemResult::out_of_memory();
    Sequence& sequence = sequences_.at(item.seq);
    for (int layer = layers.begin; layer < layers.end; ++layer) {
      std::vector<std::uint64_t>& kv = sequence.kv[layer];
      for (int i = 0; i < item.size(); ++i) {
        kv.push_back(random_bits(kv.empty() ? layer : kv.back(),
                                 item.tokens.empty() ? sequence.sampled : item.tokens[i]));
      }
      if (item.tee) send(item.seq, layer, {item.start, item.end()}, item.tee);
    }
    if (layers.begin == 0) device_.tokens_run += item.size();
    progress_.advance(item, layers);
    if (item.outputs == 0) return {};
    std::uint64_t hash = item.sampling.seed;
    for (const std::vector<std::uint64_t>& kv : sequence.kv) {
      for (const std::uint64_t value : kv) hash = random_bits(hash, value);
    }
    for (const auto [id, amount] : item.edits.biases) {
      hash = random_bits(hash, id + static_cast<int>(1000 * amount));
    }
    while (!item.edits.allows(static_cast<Token>(hash % kFakeVocab))) hash = random_bits(hash, 0);
    sequence.sampled = static_cast<Token>(hash % kFakeVocab);
    return {.tokens = {sequence.sampled}};
  }

  FakeDevice& device_;
  Progress progress_;
  std::map<SeqId, Sequence> sequences_;
  std::deque<std::vector<ItemResult>> done_;
  int polls_ = 0;
};

}  // namespace pd::test
