#include "backends/cuda/forward.h"

#include <algorithm>
#include <bit>
#include <climits>

#include "base/overloaded.h"

namespace pd::cuda {
namespace {

constexpr std::size_t kMaxGraphs = 256;
constexpr std::size_t kFewGraphs = 32;  // each takes megabytes of the card

// Rounds up by at most a quarter, or to eight; 0 and 1 stay as they are.
int bucket(int count) {
  if (count <= 1) return count;
  return round_up(count, std::clamp<int>(std::bit_floor<unsigned>(count) / 4, 8, 128));
}

}  // namespace

Forward::Forward(const Model& model, std::shared_ptr<const DeviceWeights> weights,
                 const Offloading& plan, const Capacity& most, int threads,
                 const CudaOptions& options)
    : spec_(model.spec),
      on_capture_(options.on_capture),
      shared_weights_(std::move(weights)),
      pass_(spec_, weights_, bucket(most.step_tokens), bucket(most.step_outputs), stream(),
            options),
      attention_(pass_),
      latent_(pass_),
      recurrent_(pass_),
      experts_(pass_),
      layer_inputs_(pass_),
      most_graphs_(plan.any() || options.memory ? kFewGraphs : kMaxGraphs) {
  const std::size_t logits =
      static_cast<std::size_t>(bucket(most.step_outputs)) * weights_.head.rows;
  logits_ = device_zeros<float>(logits);
  scratch_ = device_zeros<float>(logits);
  joined_ = device_zeros<float>(pass_.max_rows * weights_.join.cols);
  if (plan.any())
    offload_ = std::make_unique<Offload>(model, weights_, plan, options, threads, stream());
  pass_.offload = offload_.get();
  warm_up(bucket(most.step_tokens));
}

// The first use of a kernel loads it, and may make the driver set memory aside. Both belong before
// the KV pool is sized. Kernels that find no rows end without waiting, so these cannot overlap.
void Forward::warm_up(int max_rows) {
  const DeviceArray<Batch> empty = device_zeros<Batch>(2);
  const int rows = std::min(max_rows, kManyVisits);
  const int outputs = weights_.part.has_head ? 1 : 0;
  run(std::vector<Item>(1), [&] {
    enqueue_whole({.batch = empty.get(), .rows = 1, .singles = 1, .outputs = outputs});
    if (rows > 1)
      enqueue_whole({.batch = empty.get(), .rows = rows, .tiles = 1, .outputs = outputs});
  });
  check(cudaStreamSynchronize(stream()));
  pass_.allow_overlap();
}

std::size_t Forward::working_bytes(const Model& model, int max_rows, int max_outputs) {
  const ModelSpec& spec = model.spec;
  constexpr int kWide = sizeof(float);
  const auto narrow = static_cast<int>(size_of(DeviceWeights::type_for(model)));
  const auto is_fused = [](const MlpWeights& w) {
    return w.up.rows == 0 || (w.up.quantised && stored_alike(w.gate, w.up));
  };
  const bool all_fused = std::ranges::all_of(model.layers, [&](const LayerWeights& w) {
    return is_fused(w.mlp) && (w.experts.each.empty() || is_fused(w.experts.each.front()));
  });
  const int activated = narrow + (all_fused ? 0 : 2 * kWide);
  // The bytes that each kind of layer holds for a row.
  const Overloaded held = {
      [&](const AttentionSpec& one) { return (4 * one.q_dim() + 2 * one.kv_dim()) * kWide; },
      [&](const LatentAttentionSpec& one) { return 4 * one.heads * kMaxLatentRow * kWide; },
      [&](const LinearAttentionSpec& one) {
        return (2 * mixed_width(one) + 3 * one.v_dim() + one.heads * kChunkTerms) * kWide;
      },
      [&](const ShortConvSpec& one) { return 4 * one.conv.channels * kWide; },
      [&](const MlpSpec& one) { return one.width * activated; },
      [&](const ExpertsSpec& one) {
        const int beside = one.dense.value_or(one.shared.value_or(MlpSpec())).width;
        return ((one.chosen + 1) * one.each.width + beside) * activated +
               ((one.chosen + 3) * spec.hidden + one.count) * kWide;
      }};
  const std::size_t layers =
      most<AttentionSpec>(spec, held) + most<LatentAttentionSpec>(spec, held) +
      most<LinearAttentionSpec>(spec, held) + most<ShortConvSpec>(spec, held) +
      most<MlpSpec>(spec, held) + most<ExpertsSpec>(spec, held);
  const bool is_given = model.join || model.part.first_layer > 0;
  const std::size_t states = (is_given ? 8 : 4) * spec.hidden + model.input_table.cols;
  constexpr std::size_t kForProducts = 96 << 20;  // SplitScratch, and cuBLASLt's
  return kForProducts + max_rows * (layers + states * kWide) +
         std::size_t{2} * kWide * max_outputs * model.head.rows;
}

void Forward::run(std::span<const Item> items, const std::function<void()>& enqueue) {
  streams_ = offload_ && offload_->streams(items);
  offload_ ? offload_->run(items, enqueue) : enqueue();
}

std::byte* Forward::hidden(int row) const {
  return reinterpret_cast<std::byte*>(pass_.hidden_of(false)) + row * hidden_row_bytes();
}

Grids Forward::grids_for(const Batch* batch, const Batch* counts) const {
  const Batch& all = counts[0];
  // In a fused pass, a row of padding would have experts of its own to read.
  const auto grid = [&](int count) { return count <= pass_.most_fused() ? count : bucket(count); };
  Grids grids = {batch, grid(all.row_count), grid(all.single_count), grid(all.tile_count),
                 grid(all.output_count)};
  grids.runs = {grid(all.run_count), all.longest_run};
  grids.context = context_for(grids.runs.count, all.longest_single);
  grids.short_tiles = all.longest_in_tiles <= kShortContext;
  if (most<AttentionSpec>(spec_, [](const AttentionSpec& one) { return one.kv_from ? 1 : 0; }) >
      0) {
    grids.context = std::max(grids.context, context_for(grids.outputs, counts[1].longest_single));
  }
  return grids;
}

int Forward::context_for(int runs, int longest) const {
  if (runs == 0) return 0;
  const Gpu& gpu = pass_.in_order().gpu;
  int least = INT_MAX;
  int greatest = 0;
  for (const auto& [heads, place, latent] : layout().parts()) {
    if (heads.heads == 0) continue;
    const int each = latent ? kLatentsPerSplit : positions_per_split(heads);
    const int splits = latent ? LatentLayers::most_splits(heads.heads, gpu, runs)
                              : AttentionLayers::most_splits(heads, gpu, {runs});
    least = std::min(least, each);
    greatest = std::max(greatest, each * splits);
  }
  return std::clamp(static_cast<int>(std::bit_ceil<unsigned>(longest)), least, greatest);
}

void Forward::enqueue_whole(const Grids& grids) {
  begin(grids, {0, spec_.layer_count()});
  for (int layer = 0; layer < spec_.layer_count(); ++layer) run_layer(layer);
  sample();
}

void Forward::run_whole(const Grids& grids) {
  if (streams_) return enqueue_whole(grids);
  // A prompt that joins running sequences makes a step of too many possible sizes to keep a graph
  // for each. Its kernels are launched while the step before it runs.
  if (grids.singles > 0 && grids.tiles > 0) return enqueue_whole(grids);
  if (grids.runs.count > 1 && grids.runs.longest > 1) return enqueue_whole(grids);  // likewise
  if (!graphs_.contains(grids)) {
    if (graphs_.size() == most_graphs_) graphs_.clear();  // one that is running ends first
    graphs_.emplace(grids, capture(stream(), [&] { enqueue_whole(grids); }));
    on_capture_();
  }
  check(cudaGraphLaunch(graphs_.at(grids).get(), stream()));
}

void Forward::begin(const Grids& grids, Range layers) {
  step_ = grids;
  pass_.begin(grids);
  look_up(pass_.hidden(), layers.begin == 0);
  if (joined_) join_given();
  if (layers.begin == 0 && weights_.part.first_layer > 0) {
    place_rows(pass_.in_order(),
               {.batch = grids.batch,
                .size = spec_.hidden,
                .out = pass_.hidden(),
                .width = pass_.hidden_width,
                .pitch = pass_.hidden_width},
               grids.rows);
  }
  // A pass that stops earlier does not know yet which rows will need logits.
  last_for_all_ = layers.end == spec_.layer_count() && narrows(grids)
                      ? std::max(spec_.last_kv_layer(), layers.begin)
                      : layers.end;
}

bool Forward::narrows(const Grids& grids) const {
  return weights_.part.has_head &&
         (grids.rows > pass_.most_fused() || grids.tiles > 0 || grids.outputs < grids.rows);
}

void Forward::join_given() {
  const int hidden = spec_.hidden;
  for (const int half : {0, 1}) {
    place_rows(pass_.in_order(),
               {step_.batch, half == 0 ? pass_.hidden() : nullptr, weights_.join_norms[half],
                spec_.norm_eps, hidden, joined_.get() + half * hidden, hidden, weights_.join.cols},
               step_.rows);
  }
  pass_.project(weights_.join, {joined_.get(), 2 * hidden}, pass_.hidden());
}

void Forward::look_up(float* embedded, bool embeds) {
  Lookup embedding = {.out = embedded,
                      .scale = spec_.embedding_scale,
                      .eps = spec_.embedding_norm ? spec_.norm_eps : -1,
                      .norm_size = spec_.hidden};
  layer_inputs_.look_up(embedding);
  embedding.pairs = weights_.first_pair.back();
  embedding.turns = reinterpret_cast<const float2*>(weights_.turns);
  embedding.angles = pass_.angles(0);
  pass_.look_up(embeds ? weights_.embedding : Projection{.parts = {DeviceMatrix()}}, embedding);
}

void Forward::run_layer(int layer) {
  if (pass_.rows() == 0) return;
  pass_.begin_layer(layer);
  compute_layer(layer);
  if (offload_) offload_->end_layer(layer);
}

void Forward::compute_layer(int layer) {
  const LayerSpec& spec = spec_.layers[layer];
  const DeviceWeights::Layer& w = weights_.layers[layer];
  const float eps = spec.output_norm_eps.value_or(0);

  const Overloaded mix = {[&](const AttentionSpec& kind) { attention_.run(kind, layer); },
                          [&](const LatentAttentionSpec& kind) { latent_.run(kind, layer); },
                          [&](const LinearAttentionSpec& kind) { recurrent_.run(kind, layer); },
                          [&](const ShortConvSpec& kind) { recurrent_.run(kind, layer); },
                          [](Absent) {}};
  std::visit(mix, spec.mixer);
  const void* mixed = pass_.mixed();
  if (layer == last_for_all_) {
    mixed = pass_.keep_outputs(w.mixer_out.cols);
    if (pass_.rows() == 0) return;
    if (layer < spec_.layer_count() - 1 || spec_.layer_input) look_up(pass_.spare(), false);
  }
  // The layer's last branch brings its scale.
  const float scale = spec_.layer_input ? 1 : w.scale;
  if (spec.has_mixer()) {
    pass_.add(w.mixer_out, {mixed},
              {w.mixer_out_bias, w.mixer_output_norm, eps, spec.has_feed_forward() ? 1 : scale});
  }

  // After cuBLASLt's kernels, a fused end makes the driver leave longer gaps in the whole graph.
  if (layer == last_for_all_ && weights_.any_packed) pass_.fuse_if_few();

  const Joining how = {nullptr, w.feed_forward_output_norm, eps, scale};
  const Overloaded feed_forward = {
      [&](const MlpSpec& kind) {
        const Pass::Input input = pass_.normed(w.feed_forward_norm);
        pass_.add(w.mlp.down, pass_.activate(w.mlp.gate_up, kind.activation, input), how);
      },
      [&](const ExpertsSpec& kind) { experts_.run(kind, layer, how); }, [](Absent) {}};
  std::visit(feed_forward, spec.feed_forward);

  if (spec_.layer_input) layer_inputs_.run(*spec_.layer_input, layer);
}

void Forward::sample() {
  if (step_.outputs == 0) return;
  pass_.project(weights_.head, pass_.normed(weights_.final_norm), logits_.get());
  if (spec_.logit_cap > 0) {
    soft_cap(pass_.next_launch(), spec_.logit_cap, logits_.get(),
             static_cast<std::size_t>(step_.outputs) * weights_.head.rows);
  }
  cuda::sample(pass_.next_launch(),
               {step_.batch, logits_.get(), scratch_.get(), spec_.logit_count()}, step_.outputs);
}

void Forward::norm_outputs(const Grids& grids, float* out) {
  const float* rows = pass_.hidden_of(narrows(grids));
  rms_norm(pass_.in_order(), {rows, weights_.final_norm, spec_.norm_eps, spec_.hidden, out},
           grids.outputs);
}

}  // namespace pd::cuda
