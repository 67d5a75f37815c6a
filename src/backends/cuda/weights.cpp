#include "backends/cuda/weights.h"

#include <algorithm>

#include "backends/cuda/kernels/experts.h"
#include "base/error.h"
#include "base/overloaded.h"
#include "model/feature_set.h"

namespace pd::cuda {
namespace {

std::vector<const Matrix*> matrices_of(const Model& model) {
  std::vector<const Matrix*> all = {&model.embedding, &model.input_table};
  if (!model.spec.tied_embeddings) all.push_back(&model.head);
  if (model.join) all.push_back(&model.join->matrix);
  for (const LayerWeights& w : model.layers) {
    for (const Matrix* matrix : w.matrices()) all.push_back(matrix);
  }
  return all;
}

bool has_quantised(const Model& model) {
  return std::ranges::any_of(matrices_of(model), &Matrix::quantised);
}

constexpr std::size_t kLayerPadding = 64 << 10;

using Layer = DeviceWeights::Layer;
using Where = Uploader::Where;

Where on_host_if(bool condition) { return condition ? Where::kHost : Where::kCard; }

template <class AnyLayer>
auto movable_projections(AnyLayer& w) {
  return std::array{
      &w.mixer_in,         &w.mixer_out, &w.mlp.gate_up, &w.mlp.down, &w.experts.each.gate_up,
      &w.experts.each.down};
}

Uploader::Matrices present(Uploader::Matrices all) {
  std::erase_if(all, [](const Matrix* matrix) { return matrix->rows == 0; });
  return all;
}

void upload_attention(Uploader& upload, const AttentionSpec& spec, const AttentionWeights& w,
                      Where where, Layer& layer) {
  layer.mixer_in =
      upload.stack(present(spec.v_from_k ? Uploader::Matrices{&w.q, &w.k, &w.gate}
                                         : Uploader::Matrices{&w.q, &w.k, &w.v, &w.gate}),
                   where);
  std::vector<float> bias = w.q_bias;
  bias.insert(bias.end(), w.k_bias.begin(), w.k_bias.end());
  bias.insert(bias.end(), w.v_bias.begin(), w.v_bias.end());
  layer.attention = {upload.vector(bias), upload.vector(w.q_norm), upload.vector(w.k_norm),
                     upload.vector(w.sinks)};
  layer.mixer_out = upload.stack({&w.out}, where);
  layer.mixer_out_bias = upload.vector(w.out_bias);
}

void upload_latent(Uploader& upload, const LatentAttentionWeights& w, Where where, Layer& layer) {
  const auto of_heads = [&](const std::vector<Matrix>& each) {
    Uploader::Matrices all;
    for (const Matrix& one : each) all.push_back(&one);
    return upload.of_experts(all);
  };
  layer.mixer_in = upload.stack({&w.latent, &w.k_rope}, where);
  layer.latent = {.q_down = w.q_down.rows > 0 ? upload.stack({&w.q_down}) : Projection(),
                  .q_norm = upload.vector(w.q_norm),
                  .q = upload.stack({&w.q_plain, &w.q_rope}),
                  .latent_norm = upload.vector(w.latent_norm),
                  .k_up = of_heads(w.k_up),
                  .v_up = of_heads(w.v_up)};
  layer.mixer_out = upload.stack({&w.out}, where);
}

// Files often leave the few rows of the steps plain, and cuBLASLt is faster for those alone.
void upload_recurrent(Uploader& upload, const RecurrentWeights& w, Where where, Layer& layer) {
  Uploader::Matrices in = present({&w.q, &w.k, &w.v, &w.gate});
  const Uploader::Matrices steps = present({&w.step, &w.strength});
  const bool together =
      std::ranges::all_of(steps, [&](const Matrix* one) { return stored_alike(*one, w.gate); });
  if (together) in.insert(in.end(), steps.begin(), steps.end());
  layer.mixer_in = upload.stack(in, where);
  layer.recurrent = {.steps = together ? Projection() : upload.stack(steps),
                     .conv = upload.vector(w.conv.weights),
                     .conv_bias = upload.vector(w.conv.bias),
                     .step_bias = upload.vector(w.step_bias),
                     .rate = upload.vector(w.rate),
                     .skip = upload.vector(w.skip),
                     .norm = upload.vector(w.norm)};
  layer.mixer_out = upload.stack({&w.out}, where);
}

DeviceWeights::Mlp upload_mlps(Uploader& upload, const std::vector<const MlpWeights*>& each,
                               Where where) {
  const auto all = [&](Matrix MlpWeights::* matrix) {
    Uploader::Matrices matrices;
    for (const MlpWeights* one : each) matrices.push_back(&(one->*matrix));
    return matrices;
  };
  DeviceWeights::Mlp mlps = {
      each.front()->gate.rows > 0
          ? upload.interleave(all(&MlpWeights::gate), all(&MlpWeights::up), where)
          : upload.of_experts(all(&MlpWeights::up), where),
      upload.of_experts(all(&MlpWeights::down), where)};
  if (each.front()->down_bias.empty()) return mlps;

  std::vector<float> gate_up;
  std::vector<float> down;
  for (const MlpWeights* one : each) {
    for (std::size_t i = 0; i < one->gate_bias.size(); ++i)
      gate_up.insert(gate_up.end(), {one->gate_bias[i], one->up_bias[i]});
    gate_up.resize(round_up<std::size_t>(gate_up.size(), mlps.gate_up.rows));
    down.insert(down.end(), one->down_bias.begin(), one->down_bias.end());
    down.resize(round_up<std::size_t>(down.size(), mlps.down.rows));
  }
  mlps.gate_up_bias = upload.vector(gate_up);
  mlps.down_bias = upload.vector(down);
  return mlps;
}

bool mlps_alike(const MlpWeights& a, const MlpWeights& b) {
  return stored_alike(a.gate, b.gate) && stored_alike(a.up, b.up) && stored_alike(a.down, b.down);
}

DeviceWeights::Experts upload_experts(Uploader& upload, const ExpertsSpec& spec,
                                      const LayerWeights& layer, const float* usual_norm,
                                      Where where) {
  const ExpertsWeights& w = layer.experts;
  std::vector<const MlpWeights*> each;
  each.reserve(w.each.size() + 1);
  for (const MlpWeights& one : w.each) each.push_back(&one);
  const bool ends_with_shared = where == Where::kCard && spec.shared &&
                                spec.shared->width == spec.each.width &&
                                spec.shared->activation == spec.each.activation && !spec.bias &&
                                spec.count < kMaxExperts && mlps_alike(layer.mlp, w.each.front());
  if (ends_with_shared) each.push_back(&layer.mlp);
  const Matrix shared_gate = {DType::kF32, w.shared_gate.empty() ? 0 : 1, w.router.cols,
                              std::as_bytes(std::span(w.shared_gate)).data()};
  return {.router = upload.stack_in_f32(present({&w.router, &shared_gate})),
          .router_bias = upload.vector(w.router_bias),
          .choice_bias = upload.vector(w.choice_bias),
          .each = upload_mlps(upload, each, where),
          .ends_with_shared = ends_with_shared,
          .router_norm = w.router_norm.empty() ? usual_norm : upload.vector(w.router_norm),
          .norm = w.norm.empty() ? usual_norm : upload.vector(w.norm),
          .output_norm = upload.vector(w.output_norm),
          .dense_output_norm = upload.vector(w.dense_output_norm),
          .scales = upload.vector(w.scales)};
}

Layer upload_layer(Uploader& upload, const LayerSpec& spec, const LayerWeights& w,
                   Offloading::Layer on_host) {
  const Where where = on_host_if(on_host.mixer);
  Layer layer = {.mixer_norm = upload.vector(w.mixer_norm),
                 .mixer_output_norm = upload.vector(w.mixer_output_norm),
                 .feed_forward_norm = upload.vector(w.feed_forward_norm),
                 .feed_forward_output_norm = upload.vector(w.feed_forward_output_norm),
                 .scale = spec.scaled ? w.scale : 1};
  const Overloaded upload_mixer = {
      [&](const AttentionSpec& kind) { upload_attention(upload, kind, w.attention, where, layer); },
      [&](const LatentAttentionSpec&) { upload_latent(upload, w.latent, where, layer); },
      [&](const LinearAttentionSpec&) { upload_recurrent(upload, w.recurrent, where, layer); },
      [&](const ShortConvSpec&) { upload_recurrent(upload, w.recurrent, where, layer); },
      [](Absent) {}};
  std::visit(upload_mixer, spec.mixer);
  const auto* experts = std::get_if<ExpertsSpec>(&spec.feed_forward);
  if (experts) {
    layer.experts = upload_experts(upload, *experts, w, layer.feed_forward_norm,
                                   on_host_if(on_host.feed_forward));
  }
  if (w.mlp.down.rows > 0 && !layer.experts.ends_with_shared)
    layer.mlp = upload_mlps(upload, {&w.mlp}, on_host_if(on_host.feed_forward && !experts));
  if (w.input.out.rows > 0) {
    layer.input = {upload.stack({&w.input.projection}), upload.stack({&w.input.gate}),
                   upload.stack({&w.input.out}), upload.vector(w.input.out_norm)};
  }
  return layer;
}

}  // namespace

std::vector<const Projection*> DeviceWeights::Layer::projections() const {
  return {&mixer_in, &latent.q_down,  &latent.q,         &recurrent.steps, &mixer_out, &mlp.gate_up,
          &mlp.down, &experts.router, &input.projection, &input.gate,      &input.out};
}

std::vector<const Projection*> DeviceWeights::Layer::on_host() const {
  std::vector<const Projection*> found;
  std::ranges::copy_if(movable_projections(*this), std::back_inserter(found),
                       [](const Projection* one) { return !one->on_host.empty(); });
  return found;
}

DeviceWeights::DeviceWeights(const Model& model, std::shared_ptr<const DeviceWeights> target,
                             const Offloading& offloading, Pinned tables)
    : any_packed(has_quantised(model)),
      type(type_for(model)),
      part(model.part),
      tables_(std::move(tables)),
      target_(std::move(target)) {
  Uploader upload(type, memory_);
  if (target_ && target_->type != type) target_ = nullptr;
  const auto table = [&](const Matrix& matrix) {
    return matrix.rows > 0 ? upload.stack({&matrix}) : Projection{.parts = {DeviceMatrix()}};
  };
  if (tables_) {
    std::fill_n(tables_.get(), offloading.table_bytes, std::byte());
    upload.use({tables_.get(), offloading.table_bytes});
  }
  if (tables_) input_table = table(model.input_table);
  // One block wastes nothing on the driver's rounding, which the plan has not counted.
  std::span<std::byte> block;
  if (const std::size_t bytes = offloading.card_weight_bytes; offloading.any() && bytes > 0)
    block = {memory_.emplace_back(device_zeros(bytes)).get(), bytes};
  const bool pins_embedding = tables_ && !model.spec.tied_embeddings;
  if (!pins_embedding) upload.use(block);
  embedding = target_ && target_->embedding.rows > 0 ? target_->embedding : table(model.embedding);
  if (pins_embedding) upload.use(block);
  if (!tables_) input_table = table(model.input_table);
  if (part.has_head)
    head = target_ ? target_->head : model.spec.tied_embeddings ? embedding : table(model.head);
  if (model.join) {
    join = upload.stack({&model.join->matrix});
    join_norms = {upload.vector(model.join->embedding_norm),
                  upload.vector(model.join->hidden_norm)};
  }
  final_norm = upload.vector(model.final_norm);
  input_norm = upload.vector(model.input_norm);
  for (int layer = 0; layer < model.spec.layer_count(); ++layer) {
    layers.push_back(
        upload_layer(upload, model.spec.layers[layer], model.layers[layer],
                     offloading.any() ? offloading.layers[layer] : Offloading::Layer()));
  }
  upload.finish();
  if (offloading.any()) make_pool(offloading.pool_bytes);

  std::vector<float> all_turns;
  for (const Rope& rope : model.spec.ropes) {
    for (const float frequency : rope.frequencies)
      all_turns.insert(all_turns.end(), {frequency, rope.scale});
    first_pair.push_back(first_pair.back() + rope.dim() / 2);
  }
  turns = upload.vector(all_turns);
}

void DeviceWeights::make_pool(std::size_t bytes) {
  pool = {memory_.emplace_back(device_zeros(bytes)).get(), bytes};
  std::size_t most = 0;
  for (Layer& layer : layers) {
    std::size_t used = 0;
    for (Projection* projection : movable_projections(layer)) {
      for (std::size_t i = 0; i < projection->on_host.size(); ++i) {
        DeviceMatrix& matrix = projection->parts[i];
        matrix.data = pool.data() + used;
        used += round_up(projection->on_host[i].experts.size() * matrix.expert_bytes, kAlignment);
      }
    }
    most = std::max(most, used);
  }
  spare = pool.subspan(std::min(most, bytes));
}

DType DeviceWeights::type_for(const Model& model) {
  if (!has_quantised(model)) return model.type();
  // Training puts no bound on what a norm follows, and a square soon outgrows f16 too.
  const bool unbounded = features_of(model.spec).has(Feature::kOutputNorms) ||
                         features_of(model.spec).has(Feature::kSquaredRelu);
  return unbounded || model.type() == DType::kBF16 ? DType::kBF16 : DType::kF16;
}

std::string DeviceWeights::obstacle(const Model& model) {
  for (const Matrix* matrix : matrices_of(model)) {
    if (matrix->quantised && matrix != &model.input_table && matrix->cols > kMostMatvecCols)
      return fmt::format("a quantised matrix has {} columns, and the kernels go up to {}",
                         matrix->cols, kMostMatvecCols);
  }
  for (std::size_t layer = 0; layer < model.layers.size(); ++layer) {
    const std::vector<MlpWeights>& each = model.layers[layer].experts.each;
    const auto like_the_first = [&](const MlpWeights& one) { return mlps_alike(one, each[0]); };
    if (!std::ranges::all_of(each, like_the_first))
      return fmt::format("the experts of layer {} differ in their encodings", layer);
  }
  return "";
}

std::size_t DeviceWeights::bytes_for(const Model& model) {
  const DType type = type_for(model);
  std::size_t bytes = 0;
  for (const Matrix* matrix : matrices_of(model)) {
    const bool is_shared = model.join && (matrix == &model.embedding || matrix == &model.head);
    bytes += is_shared ? 0 : describe(*matrix, matrix->rows, type).bytes();
  }
  for (const LayerWeights& w : model.layers) {
    bytes += sizeof(float) * w.experts.router.cols * (w.experts.router.rows + kPad);
    for (const std::vector<float>* vector : w.vectors()) bytes += sizeof(float) * vector->size();
    bytes += kLayerPadding;
  }
  return bytes;
}

}  // namespace pd::cuda
