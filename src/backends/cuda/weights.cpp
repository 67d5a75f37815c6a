#include "backends/cuda/weights.h"

#include <algorithm>

#include "base/error.h"

namespace pd::cuda {
namespace {

std::vector<const Matrix*> matrices_of(const Model& model) {
  std::vector<const Matrix*> all = {&model.embedding, &model.input_table};
  if (!model.spec.tied_embeddings) all.push_back(&model.head);
  for (const LayerWeights& w : model.layers) {
    for (const Matrix* matrix : w.matrices()) all.push_back(matrix);
  }
  return all;
}

bool has_quantised(const Model& model) {
  return std::ranges::any_of(matrices_of(model), &Matrix::quantised);
}

DType plain_type(const Model& model) {
  if (!has_quantised(model)) return model.type();
  // Training puts no bound on what a norm follows, and Gemma's activations outgrow f16.
  const bool unbounded = std::ranges::any_of(
      model.spec.layers, [](const LayerSpec& layer) { return layer.output_norm_eps.has_value(); });
  return unbounded || model.type() == DType::kBF16 ? DType::kBF16 : DType::kF16;
}

DeviceWeights::Attention upload_attention(Uploader& upload, const AttentionSpec& spec,
                                          const AttentionWeights& w) {
  Uploader::Matrices in = {&w.q};
  if (!spec.kv_from) in.push_back(&w.k);
  if (!spec.kv_from && !spec.v_from_k) in.push_back(&w.v);
  if (spec.gated) in.push_back(&w.gate);
  std::vector<float> bias = w.q_bias;
  bias.insert(bias.end(), w.k_bias.begin(), w.k_bias.end());
  bias.insert(bias.end(), w.v_bias.begin(), w.v_bias.end());
  return {.in = upload.stack(in),
          .bias = upload.vector(bias),
          .q_norm = upload.vector(w.q_norm),
          .k_norm = upload.vector(w.k_norm),
          .sinks = upload.vector(w.sinks),
          .out = upload.stack({&w.out}),
          .out_bias = upload.vector(w.out_bias)};
}

DeviceWeights::Mlp upload_mlps(Uploader& upload, std::span<const MlpWeights> each) {
  const auto all = [&](Matrix MlpWeights::* matrix) {
    Uploader::Matrices matrices;
    for (const MlpWeights& one : each) matrices.push_back(&(one.*matrix));
    return matrices;
  };
  DeviceWeights::Mlp mlps = {upload.interleave(all(&MlpWeights::gate), all(&MlpWeights::up)),
                             upload.of_experts(all(&MlpWeights::down))};
  if (each.front().down_bias.empty()) return mlps;

  std::vector<float> gate_up;
  std::vector<float> down;
  for (const MlpWeights& one : each) {
    for (std::size_t i = 0; i < one.gate_bias.size(); ++i)
      gate_up.insert(gate_up.end(), {one.gate_bias[i], one.up_bias[i]});
    gate_up.resize(round_up<std::size_t>(gate_up.size(), mlps.gate_up.rows));
    down.insert(down.end(), one.down_bias.begin(), one.down_bias.end());
    down.resize(round_up<std::size_t>(down.size(), mlps.down.rows));
  }
  mlps.gate_up_bias = upload.vector(gate_up);
  mlps.down_bias = upload.vector(down);
  return mlps;
}

DeviceWeights::Experts upload_experts(Uploader& upload, const ExpertsWeights& w,
                                      const float* usual_norm) {
  return {.router = upload.in_f32(w.router),
          .router_bias = upload.vector(w.router_bias),
          .each = upload_mlps(upload, w.each),
          .router_norm = w.router_norm.empty() ? usual_norm : upload.vector(w.router_norm),
          .norm = w.norm.empty() ? usual_norm : upload.vector(w.norm),
          .output_norm = upload.vector(w.output_norm),
          .dense_output_norm = upload.vector(w.dense_output_norm),
          .scales = upload.vector(w.scales)};
}

DeviceWeights::Layer upload_layer(Uploader& upload, const LayerSpec& spec, const LayerWeights& w) {
  DeviceWeights::Layer layer = {
      .mixer_norm = upload.vector(w.mixer_norm),
      .mixer_output_norm = upload.vector(w.mixer_output_norm),
      .feed_forward_norm = upload.vector(w.feed_forward_norm),
      .feed_forward_output_norm = upload.vector(w.feed_forward_output_norm),
      .scale = spec.scaled ? w.scale : 1};
  std::visit(
      [&](const AttentionSpec& kind) {
        layer.attention = upload_attention(upload, kind, w.attention);
      },
      spec.mixer);
  if (w.mlp.down.rows > 0) layer.mlp = upload_mlps(upload, {&w.mlp, 1});
  if (!w.experts.each.empty())
    layer.experts = upload_experts(upload, w.experts, layer.feed_forward_norm);
  if (w.input.out.rows > 0) {
    layer.input = {upload.stack({&w.input.projection}), upload.stack({&w.input.gate}),
                   upload.stack({&w.input.out}), upload.vector(w.input.out_norm)};
  }
  return layer;
}

}  // namespace

std::vector<const Projection*> DeviceWeights::Layer::projections() const {
  return {&attention.in,   &attention.out,    &mlp.gate_up, &mlp.down,
          &experts.router, &input.projection, &input.gate,  &input.out};
}

DeviceWeights::DeviceWeights(const Model& model)
    : any_packed(has_quantised(model)), type(plain_type(model)) {
  Uploader upload(type, memory_);
  embedding = upload.stack({&model.embedding});
  head = model.spec.tied_embeddings ? embedding : upload.stack({&model.head});
  final_norm = upload.vector(model.final_norm);
  if (model.spec.layer_input) input_table = upload.stack({&model.input_table});
  input_norm = upload.vector(model.input_norm);
  for (int layer = 0; layer < model.spec.layer_count(); ++layer)
    layers.push_back(upload_layer(upload, model.spec.layers[layer], model.layers[layer]));

  std::vector<float> all_turns;
  for (const Rope& rope : model.spec.ropes) {
    for (const float frequency : rope.frequencies)
      all_turns.insert(all_turns.end(), {frequency, rope.scale});
    first_pair.push_back(first_pair.back() + rope.dim() / 2);
  }
  turns = upload.vector(all_turns);
}

std::string DeviceWeights::obstacle(const Model& model) {
  for (std::size_t layer = 0; layer < model.layers.size(); ++layer) {
    const std::vector<MlpWeights>& each = model.layers[layer].experts.each;
    const auto like_the_first = [&](const MlpWeights& one) {
      return stored_alike(one.gate, each[0].gate) && stored_alike(one.up, each[0].up) &&
             stored_alike(one.down, each[0].down);
    };
    if (!std::ranges::all_of(each, like_the_first))
      return fmt::format("the experts of layer {} differ in their encodings", layer);
  }
  return "";
}

std::size_t DeviceWeights::bytes_for(const Model& model) {
  const DType type = plain_type(model);
  std::size_t bytes = 0;
  for (const Matrix* matrix : matrices_of(model))
    bytes += describe(*matrix, matrix->rows, type).bytes();
  return bytes;
}

}  // namespace pd::cuda
