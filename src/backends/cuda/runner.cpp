#include "backends/cuda/runner.h"

#include <algorithm>
#include <deque>
#include <map>

#include "backends/cuda/batch_writer.h"
#include "backends/cuda/block_pool.h"
#include "backends/cuda/forward.h"
#include "backends/cuda/kernels/copy.h"
#include "base/error.h"
#include "device/paged_runner.h"

namespace pd::cuda {
namespace {

constexpr int kStepTokens = 2048;

// Graphs and cuBLASLt's kernels are loaded as they are needed, and want room too.
constexpr std::size_t kLateBytes = std::size_t{160} << 20;
// KV comes in chunks, and those of each size may be partly empty. They are small if memory is.
constexpr std::size_t kSmallChunkBytes = BlockPool::kChunkBytes / 4;
constexpr std::size_t kSlackBytes = 3 * kSmallChunkBytes;

// A guess shares all weights but its experts'. Several tokens take more kernels for each layer,
// most of all with plain weights; that is counted as the bytes that an H100 reads meanwhile.
Capacity::Drafts drafts_for(const Model& model, const Offloading& plan) {
  const auto bytes = static_cast<double>(model.bytes_per_token());
  const double of_experts = static_cast<double>(model.expert_bytes_per_token()) / bytes;
  Capacity::Drafts drafts = {.step_tokens = kStepTokens, .longest = kRunRows - 1};
  if (plan.any()) {
    drafts.token_cost = of_experts > 0 ? 0.6 : 0.1;  // the host takes most of the time
    return drafts;
  }
  const bool packed = std::ranges::any_of(model.layers.front().matrices(), &Matrix::quantised);
  drafts.is_urgent = true;
  drafts.token_cost = (packed ? 0.03 : 0.01) + 0.4 * of_experts;
  drafts.first_cost = std::min((packed ? 18e6 : 72e6) * model.spec.layer_count() / bytes, 1.0);
  return drafts;
}

// With any context.
Capacity steps_for(const Model& model, const Offloading& plan, const RunnerOptions& options) {
  constexpr int kHeadTokens = 64;  // a prediction head never reads a prompt
  const int tokens = plan.step_tokens > 0 ? plan.step_tokens
                     : model.join         ? kHeadTokens
                                          : kStepTokens;
  return fit_capacity(model.spec, options, SIZE_MAX, tokens, drafts_for(model, plan),
                      plan.streaming);
}

// What is still to be taken once a runner has been made.
std::size_t later_bytes(const Model& model, const Offloading& plan) {
  const std::size_t paused = std::max(plan.streaming.most, steps_for(model, plan, {}).step_tokens);
  return (model.join ? 0 : kLateBytes) + paused * model.spec.hidden * sizeof(float);
}

std::size_t head_bytes(const Model& model) {
  const Model* head = model.prediction_head.get();
  if (!head) return 0;
  const std::size_t embedding = model.embedding.rows > 0 ? 0 : head->embedding.bytes() / 8 * 9;
  return DeviceWeights::bytes_for(*head) + embedding + working_bytes(*head, {});
}

struct KvRoom {
  std::size_t bytes = 0;
  MemoryLimit limit;
  std::size_t chunk_bytes = 0;
};

// All computing and every write to a page is queued on the forward pass's stream. A second stream
// copies KV out while later layers run.
class CudaRunner : public PagedRunner {
 public:
  CudaRunner(const std::shared_ptr<const Model>& model, const RunnerOptions& options,
             std::unique_ptr<Forward> forward, const KvRoom& room, const Capacity& steps)
      : PagedRunner(model, options,
                    std::make_unique<BlockPool>(options.index, forward->stream(),
                                                forward->layout().page_bytes(), room.limit,
                                                room.chunk_bytes),
                    forward->layout().page_bytes(), room.bytes, steps.step_tokens, steps.drafts,
                    steps.streaming),
        spec_(model->spec),
        device_(options.index),
        forward_(std::move(forward)),
        stream_(forward_->stream()),
        sample_slots_(device_, stream_, {sizeof(Token)}) {}

  ~CudaRunner() override {
    cudaSetDevice(device_);
    cudaStreamSynchronize(copy_stream_.get());
    cudaStreamSynchronize(stream_);
  }

  bool finished() override {
    if (in_flight_.empty()) return true;
    InFlight& flight = in_flight_.front();
    while (!flight.copies.empty() && has_happened(flight.copies.front().done)) deliver(flight);
    return has_happened(flight.done);
  }

  std::vector<ItemResult> collect() override {
    if (in_flight_.empty()) fail("there is no step to collect");
    InFlight flight = std::move(in_flight_.front());
    in_flight_.pop_front();
    while (!flight.copies.empty()) deliver(flight);
    check(cudaEventSynchronize(flight.done.get()));
    drop_finished_imports();

    std::vector<ItemResult> computed;
    for (const Placed& placed : flight.placed) {
      const std::size_t outputs = placed.item->outputs;
      computed.push_back(ItemResult::sampled(
          {placed.tokens, placed.tokens + outputs},
          {placed.logits, placed.logits + (placed.logits ? outputs * spec_.logit_count() : 0)}));
      if (flight.hidden) computed.back().hidden = hidden_of(placed, flight.hidden.get());
    }
    merge_results(flight.results, std::move(computed));
    return std::move(flight.results);
  }

 private:
  struct Sequence {
    std::byte* last_sample = nullptr;
    std::map<int, StreamMemory> paused;  // an item's hidden state, by its start
  };

  // A slab that a kernel is still reading or writing.
  struct Copy {
    KvSlab slab;
    Event done;
    const KvSink* sink = nullptr;
  };

  struct InFlight {
    std::vector<ItemResult> results;
    std::vector<Item> items;  // those that were admitted
    std::vector<Placed> placed;
    std::vector<std::shared_ptr<std::byte>> pinned;
    std::shared_ptr<std::byte> hidden;  // pinned too, if any item wants it
    std::deque<Copy> copies;
    Event done;
  };

  void launch(Step step, std::vector<ItemResult> results) override {
    check(cudaSetDevice(device_));
    InFlight flight = {.results = std::move(results), .items = std::move(step.items)};
    for (Item& item : flight.items) {
      if (model().join) item.hidden.resize(item.size() * static_cast<std::size_t>(spec_.hidden));
    }
    if (!flight.items.empty()) {
      const Grids grids = upload_batch(flight);
      forward_->run(flight.items, [&] { enqueue(flight, grids, step.layers); });
      if (step.layers.end == spec_.layer_count()) copy_hidden(flight, grids);
    }
    flight.done = record(stream_);
    in_flight_.push_back(std::move(flight));
  }

  void enqueue(InFlight& flight, const Grids& grids, Range layers) {
    const bool tees =
        std::ranges::any_of(flight.items, [](const Item& item) { return item.tee != nullptr; });
    if (!tees && layers.size() == spec_.layer_count()) return forward_->run_whole(grids);

    forward_->begin(grids, layers);
    if (layers.begin > 0) move_hidden(flight.placed, false, layers);
    for (int layer = layers.begin; layer < layers.end; ++layer) {
      forward_->run_layer(layer);
      if (tees) start_tees(flight, layer);
    }
    if (layers.end < spec_.layer_count()) move_hidden(flight.placed, true, layers);
    forward_->sample();
    // Later steps may reuse these pages, and overwrite these states.
    if (!flight.copies.empty())
      check(cudaStreamWaitEvent(stream_, flight.copies.back().done.get()));
  }

  void copy_hidden(InFlight& flight, const Grids& grids) {
    if (!model().part.has_head) {
      const std::size_t bytes = grids.rows * forward_->hidden_row_bytes();
      flight.hidden = pinned_->take(bytes);
      check(cudaMemcpyAsync(flight.hidden.get(), forward_->hidden(0), bytes, cudaMemcpyDeviceToHost,
                            stream_));
    } else if (grids.outputs > 0 && std::ranges::any_of(flight.items, &Item::want_hidden)) {
      flight.hidden = pinned_->take(grids.outputs * forward_->hidden_row_bytes());
      forward_->norm_outputs(grids, reinterpret_cast<float*>(flight.hidden.get()));
    }
  }

  std::vector<float> hidden_of(const Placed& placed, const std::byte* copied) const {
    const Item& item = *placed.item;
    const bool all_rows = !model().part.has_head;
    const int first = all_rows ? placed.first_row : placed.first_output;
    const int count = all_rows ? item.size() : item.want_hidden ? item.outputs : 0;
    std::vector<float> hidden;
    for (int i = first; i < first + count; ++i) {
      const auto* row = reinterpret_cast<const float*>(copied + i * forward_->hidden_row_bytes());
      hidden.insert(hidden.end(), row, row + spec_.hidden);
    }
    return hidden;
  }

  Grids upload_batch(InFlight& flight) {
    const auto take = [&](std::size_t bytes) {
      return flight.pinned.emplace_back(pinned_->take(bytes)).get();
    };
    auto* tokens = reinterpret_cast<Token*>(take(capacity().step_outputs * sizeof(Token)));
    for (const Item& item : flight.items) {
      std::byte*& slot = sequences_[item.seq].last_sample;
      if (!slot) slot = sample_slots_.allocate(sizeof(Token));
      if (!slot) check(cudaErrorMemoryAllocation);
      std::byte* logits =
          item.want_logits ? take(sizeof(float) * item.outputs * spec_.logit_count()) : nullptr;
      flight.placed.push_back({&item, &memory_of(item.seq), reinterpret_cast<Token*>(slot), tokens,
                               reinterpret_cast<float*>(logits)});
      tokens += item.outputs;
    }

    const std::size_t room = batch_bytes(flight.placed);
    if (room > batch_room_) {
      check(cudaStreamSynchronize(stream_));
      batch_ = device_zeros(2 * room);
      batch_room_ = 2 * room;
    }
    std::byte* host = take(room);
    const std::size_t bytes = write_batch(flight.placed, spec_.logit_count(), host, batch_.get());
    copy_by_kernel(stream_, host, batch_.get(), bytes);
    return forward_->grids_for(reinterpret_cast<const Batch*>(batch_.get()),
                               reinterpret_cast<const Batch*>(host));
  }

  // Between the forward pass's rows and the sequences' own copies.
  void move_hidden(std::span<const Placed> items, bool pausing, Range layers) {
    for (const Placed& placed : items) {
      const std::size_t bytes = placed.item->size() * forward_->hidden_row_bytes();
      auto& paused = sequences_[placed.item->seq].paused;
      std::byte* rows = forward_->hidden(placed.first_row);
      if (layers.begin == 0) paused[placed.item->start] = allocate_on(stream_, bytes);
      std::byte* kept = paused.at(placed.item->start).get();
      copy_by_kernel(stream_, pausing ? rows : kept, pausing ? kept : rows, bytes);
      if (layers.end == spec_.layer_count()) paused.erase(placed.item->start);
    }
  }

  void start_tees(InFlight& flight, int layer) {
    check(cudaStreamWaitEvent(copy_stream_.get(), record(stream_).get()));
    for (const Item& item : flight.items) {
      for (const KvSlab& outline : outline_tee(item, layer)) {
        Copy copy = outline.is_blank()
                        ? Copy{outline, record(copy_stream_.get())}
                        : start_copy(item.seq, pinned_slab(outline), copy_stream_.get(), false);
        copy.sink = &item.tee;
        flight.copies.push_back(std::move(copy));
      }
    }
  }

  static void deliver(InFlight& flight) {
    check(cudaEventSynchronize(flight.copies.front().done.get()));
    Copy copy = std::move(flight.copies.front());
    flight.copies.pop_front();
    (*copy.sink)(std::move(copy.slab));
  }

  // After a pinned slab's data comes the list of pages that the copy kernel needs.
  static std::size_t page_list_at(const KvSlab& slab) {
    return round_up(slab.bytes(), sizeof(std::byte*));
  }

  KvSlab pinned_slab(KvSlab slab) {
    slab.type = slab.state_size > 0 ? DType::kF32 : DType::kF16;
    slab.data = pinned_->take(page_list_at(slab) +
                              (slab.tokens.size() / kPageTokens + 2) * sizeof(std::byte*));
    return slab;
  }

  Copy start_copy(SeqId seq, KvSlab slab, cudaStream_t stream, bool inwards) {
    std::byte* host = slab.data.get();
    if (slab.state_size > 0) {
      std::byte* state = state_for(seq, slab);
      check(cudaMemcpyAsync(inwards ? state : host, inwards ? host : state, slab.bytes(),
                            cudaMemcpyDefault, stream));
      return {std::move(slab), record(stream)};
    }
    const auto& [heads, place, latent] = forward_->layout().parts()[slab.layer];
    auto* pages = reinterpret_cast<std::byte**>(host + page_list_at(slab));
    const int first = slab.tokens.begin / kPageTokens;
    for (int page = first; page * kPageTokens < slab.tokens.end; ++page)
      pages[page - first] = memory_of(seq).tables[place.group][page].get();
    (latent ? copy_latents : copy_kv)({stream},
                                      {heads, place.offset, slab.tokens, pages, host, inwards});
    return {std::move(slab), record(stream)};
  }

  KvSlab read_kv(SeqId seq, const KvSlab& outline) override {
    check(cudaSetDevice(device_));
    const Copy copy = start_copy(seq, pinned_slab(outline), stream_, false);
    check(cudaEventSynchronize(copy.done.get()));
    return copy.slab;
  }

  void write_kv(SeqId seq, const KvSlab& slab) override {
    check(cudaSetDevice(device_));
    drop_finished_imports();
    KvSlab pinned = pinned_slab(slab);
    convert(slab.data.get(), slab.type, pinned.data.get(), pinned.type,
            slab.bytes() / size_of(slab.type));
    imports_.push_back(start_copy(seq, std::move(pinned), stream_, true));
  }

  void drop_finished_imports() {
    while (!imports_.empty() && has_happened(imports_.front().done)) imports_.pop_front();
  }

  void forget(SeqId seq) override {
    const auto sequence = sequences_.extract(seq);
    if (sequence && sequence.mapped().last_sample)
      sample_slots_.free(sequence.mapped().last_sample, sizeof(Token));
  }

  const ModelSpec& spec_;
  int device_;
  std::unique_ptr<Forward> forward_;
  cudaStream_t stream_;
  Stream copy_stream_ = make_stream();
  std::shared_ptr<PinnedPool> pinned_ = std::make_shared<PinnedPool>();
  BlockPool sample_slots_;
  // Graphs hold this address, so growing it means capturing them anew.
  std::size_t batch_room_ = std::size_t{1} << 20;
  DeviceArray<> batch_ = device_zeros(batch_room_);
  std::map<SeqId, Sequence> sequences_;
  std::deque<InFlight> in_flight_;
  std::deque<Copy> imports_;
};

}  // namespace

std::size_t working_bytes(const Model& model, const Offloading& plan) {
  const Capacity most = steps_for(model, plan, {});
  return Forward::working_bytes(model, most.step_tokens, most.step_outputs) +
         later_bytes(model, plan) + kSlackBytes + head_bytes(model);
}

std::unique_ptr<Runner> make_runner(const std::shared_ptr<const Model>& model,
                                    std::shared_ptr<const DeviceWeights> weights,
                                    const Offloading& plan, const RunnerOptions& options,
                                    const CudaOptions& cuda) {
  Offloading own = plan;
  // Experts get fuller groups from a longer step, which is worth its memory where there is plenty.
  if (!plan.any() && !model->join && most<ExpertsSpec>(model->spec, &ExpertsSpec::count) > 0 &&
      free_memory(cuda.memory) >
          DeviceWeights::bytes_for(*model) + 4 * working_bytes(*model, plan)) {
    own.step_tokens = 2 * kStepTokens;
  }
  const Capacity steps = steps_for(*model, own, options);
  auto forward =
      std::make_unique<Forward>(*model, std::move(weights), own, steps, options.threads, cuda);

  const auto less = [](std::size_t all, std::size_t some) { return all - std::min(all, some); };
  const std::size_t later = later_bytes(*model, own);
  const std::size_t free = less(free_memory(cuda.memory), later + kSlackBytes + head_bytes(*model));
  // Otherwise there may be many more graphs, and larger chunks.
  const bool is_tight = cuda.memory || plan.any();
  const std::size_t margin = is_tight ? 0 : std::min(free / 2, 3 * kLateBytes);
  const KvRoom room = {free - margin,
                       cuda.memory ? MemoryLimit(less(*cuda.memory, later)) : MemoryLimit(),
                       is_tight ? kSmallChunkBytes : BlockPool::kChunkBytes};
  return std::make_unique<CudaRunner>(model, options, std::move(forward), room, steps);
}

}  // namespace pd::cuda
