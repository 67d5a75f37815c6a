#pragma once

#include <atomic>
#include <cstring>
#include <functional>
#include <map>

#include "base/error.h"
#include "device/finished_steps.h"
#include "device/paged_runner.h"
#include "scheduler/request.h"
#include "support/models.h"
#include "support/specs.h"

namespace pd::test {

// A layer for each of `windows`: attention with that window, or with kRecurrent a state.
inline constexpr int kRecurrent = -1;
inline ModelSpec hash_spec(const std::vector<int>& windows) {
  ModelSpec spec = plain_spec(
      {.vocab = 1000, .layers = static_cast<int>(windows.size()), .kv_heads = 1, .head_dim = 2});
  for (int layer = 0; layer < spec.layer_count(); ++layer) {
    spec.attention(layer).window = windows[layer];
    if (windows[layer] == kRecurrent) spec.layers[layer].mixer = ShortConvSpec{{100, 2}};
  }
  return spec;
}

// Shared with the test, which may outlive the runner.
struct HashDevice {
  std::size_t kv_bytes = 1 << 30;
  int step_tokens = 100;
  Capacity::Streaming streaming;
  // Asked before each step and each slab sent; true makes it fail.
  std::function<bool()> step_fails = [] { return false; };
  std::function<bool()> loses_slab = [] { return false; };

  std::atomic<std::size_t> used_bytes = 0;
  std::atomic<std::size_t> bytes_left_held = 0;  // once the runner is gone
};

// A real PagedRunner, whose KV and states are hashes of the tokens and of what the layer could see.
// Its samples are a hash of all that the layers keep, and fresh memory is never zero. So one wrong
// or missing number changes every later token.
class HashRunner : public PagedRunner {
 public:
  HashRunner(const ModelSpec& spec, HashDevice& device)
      : PagedRunner(std::make_shared<Model>(Model{.spec = spec}), {.context = 1 << 20},
                    std::make_unique<Memory>(device), page_bytes(spec), device.kv_bytes,
                    device.step_tokens, {}, device.streaming),
        device_(device) {}
  ~HashRunner() override { device_.bytes_left_held = device_.used_bytes.load(); }

  // Now and then slow to admit it, as a real device is.
  bool finished() override { return ++polls_ % 16 != 0; }
  std::vector<ItemResult> collect() override { return done_.pop(); }

 private:
  using Hash = std::uint32_t;  // a position's key, and again its value

  class Memory : public KvMemory {
   public:
    explicit Memory(HashDevice& device) : device_(device) {}

    std::byte* allocate(std::size_t bytes) override {
      device_.used_bytes += bytes;
      std::vector block(bytes, std::byte{0x3F});
      std::byte* start = block.data();
      blocks_[start] = std::move(block);
      return start;
    }
    void free(std::byte* block, std::size_t bytes) override {
      device_.used_bytes -= bytes;
      blocks_.erase(block);
    }
    void copy(const std::byte* from, std::byte* to, std::size_t bytes) override {
      std::memcpy(to, from, bytes);
    }
    void zero(std::byte* block, std::size_t bytes) override { std::memset(block, 0, bytes); }

   private:
    HashDevice& device_;
    std::map<std::byte*, std::vector<std::byte>> blocks_;
  };

  static std::vector<std::size_t> page_bytes(const ModelSpec& spec) {
    const Retention retention(spec);
    std::vector<std::size_t> all;
    for (const auto& group : retention.groups()) all.push_back(kPageTokens * group.position_bytes);
    return all;
  }

  Hash& row(SeqId seq, int layer, int position) const {
    const std::vector<Retention::Layer>& layers = retention().layers();
    int before = 0;
    for (int i = 0; i < layer; ++i)
      before += layers[i].width > 0 && layers[i].group == layers[layer].group;
    const KvPages::Block& page =
        memory_of(seq).tables[layers[layer].group].at(position / kPageTokens);
    if (!page) fail("position {} of layer {} has been given back", position, layer);
    return reinterpret_cast<Hash*>(page.get())[before * kPageTokens + position % kPageTokens];
  }

  void run_layer(const Item& item, int layer) {
    const ModelSpec& spec = model().spec;
    for (int at = item.start; at < item.end(); ++at) {
      const Token token =
          item.tokens.empty() ? sampled_.at(item.seq) : item.tokens[at - item.start];
      if (const std::size_t size = spec.state_size(layer); size > 0) {
        float* state = memory_of(item.seq).state(layer);
        const auto old = static_cast<Hash>(state[0] + state[size - 1]);
        state[0] = state[size - 1] = static_cast<float>(random_bits(old + layer, token) >> 41);
      } else if (spec.kv_width(layer) > 0) {
        const int first = std::min(spec.first_visible(layer, at), at - 1);
        const Hash seen =
            at == 0 ? layer : row(item.seq, layer, first) + 3 * row(item.seq, layer, at - 1);
        row(item.seq, layer, at) = static_cast<Hash>(random_bits(seen, token));
      }
    }
    for (const KvSlab& outline : outline_tee(item, layer)) {
      if (!device_.loses_slab())
        item.tee(outline.is_blank() ? outline : read_kv(item.seq, outline));
    }
  }

  Token sample(const Item& item) const {
    const ModelSpec& spec = model().spec;
    std::uint64_t hash = item.sampling.seed;
    for (int layer = 0; layer < spec.layer_count(); ++layer) {
      if (spec.state_size(layer) > 0) {
        hash = random_bits(hash, static_cast<Hash>(*memory_of(item.seq).state(layer)));
        continue;
      }
      const int owner = spec.attention(layer).kv_from.value_or(layer);
      for (int at = spec.first_visible(layer, item.end() - 1); at < item.end(); ++at) {
        hash = random_bits(hash, row(item.seq, owner, at));
      }
    }
    return static_cast<Token>(hash % spec.vocab);
  }

  void launch(Step step, std::vector<ItemResult> results) override {
    std::vector<ItemResult> computed;
    for (const Item& item : step.items) {
      for (int layer = step.layers.begin; layer < step.layers.end; ++layer) run_layer(item, layer);
      computed.emplace_back();
      if (item.outputs > 0) computed.back().tokens = {sampled_[item.seq] = sample(item)};
    }
    if (device_.step_fails()) fail("the device caught fire");
    merge_results(results, std::move(computed));
    done_.push(std::move(results));
  }

  KvSlab read_kv(SeqId seq, const KvSlab& outline) override {
    const KvSlab slab = outline.allocated(DType::kF16);
    if (slab.state_size > 0) std::memcpy(slab.state(), state_for(seq, slab), slab.bytes());
    for (int at = slab.tokens.begin; slab.width > 0 && at < slab.tokens.end; ++at) {
      std::memcpy(slab.key(at), &row(seq, slab.layer, at), sizeof(Hash));
    }
    return slab;
  }

  void write_kv(SeqId seq, const KvSlab& slab) override {
    if (slab.state_size > 0) std::memcpy(state_for(seq, slab), slab.state(), slab.bytes());
    for (int at = slab.tokens.begin; slab.width > 0 && at < slab.tokens.end; ++at) {
      std::memcpy(&row(seq, slab.layer, at), slab.key(at), sizeof(Hash));
    }
  }

  void forget(SeqId seq) override { sampled_.erase(seq); }

  HashDevice& device_;
  std::map<SeqId, Token> sampled_;
  FinishedSteps done_;
  int polls_ = 0;
};

// Straight on a runner of its own, with no scheduler.
inline std::vector<Token> fresh_answer(const ModelSpec& spec, const Request& request) {
  HashDevice device = {.step_tokens = 1 << 20};
  HashRunner runner(spec, device);
  runner.open(1, std::nullopt);
  std::vector<Token> answer;
  Item item = {.seq = 1, .tokens = request.prompt, .outputs = 1, .sampling = request.sampling};
  while (std::ssize(answer) < request.max_tokens &&
         (answer.empty() || std::ranges::count(request.eos, answer.back()) == 0)) {
    answer.push_back(run_item(runner, {0, spec.layer_count()}, item).tokens.at(0));
    item.start = item.end();
    item.tokens = {answer.back()};
  }
  return answer;
}

}  // namespace pd::test
