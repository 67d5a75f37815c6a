#include "backends/cuda/offload.h"

#include <algorithm>
#include <utility>

namespace pd::cuda {

Offload::Offload(const Model& model, const DeviceWeights& weights, const Offloading& plan,
                 const CudaOptions& options, int threads, cudaStream_t stream)
    : stream_(stream),
      least_streamed_(plan.streaming.least),
      host_(weights, options.host_products, threads, options.pins),
      streamer_(weights, host_, stream, copies_.get()),
      experts_(model.spec, weights, host_, stream, copies_.get()),
      calls_(list_calls(model, weights), least_streamed_) {
  for (int layer = 0; layer < model.spec.layer_count(); ++layer) {
    if (!weights.layers[layer].on_host().empty()) on_host_.insert(layer);
  }
}

std::vector<HostCalls::Call> Offload::list_calls(const Model& model, const DeviceWeights& weights) {
  std::vector<HostCalls::Call> calls;
  for (int layer = 0; layer < model.spec.layer_count(); ++layer) {
    const DeviceWeights::Layer& w = weights.layers[layer];
    for (const Projection* weight : w.on_host()) {
      if (weight == &w.experts.each.gate_up) continue;
      numbers_[weight] = static_cast<int>(calls.size());
      if (weight == &w.experts.each.down) {
        calls.push_back(experts_call(model, layer));
        continue;
      }
      calls.push_back({weight->cols, 0, weight->rows,
                       [this, matrices = weight->host_matrices()](const Mailbox& box, int rows) {
                         host_.products().multiply(matrices, box.input, rows, box.result);
                       }});
    }
  }
  return calls;
}

HostCalls::Call Offload::experts_call(const Model& model, int layer) {
  const auto& spec = std::get<ExpertsSpec>(model.spec.layers[layer].feed_forward);
  const auto answer = [this, &spec, &each = model.layers[layer].experts.each, layer](
                          const Mailbox& box, int rows) {
    const std::size_t count = static_cast<std::size_t>(rows) * spec.chosen;
    std::vector<HostProducts::Choice> choices(count);
    std::vector<int> chosen(count);
    for (std::size_t i = 0; i < count; ++i) {
      choices[i] = {box.choices[i].expert, box.choices[i].weight};
      chosen[i] = choices[i].expert;
    }
    host_.products().run_experts(spec.each, each, choices, box.input, rows, box.result);
    experts_.cache(layer).note(chosen, rows);
  };
  return {model.spec.hidden, spec.chosen, model.spec.hidden, answer};
}

bool Offload::streams(std::span<const Item> items) const {
  int rows = 0;
  for (const Item& item : items) rows += item.size();
  return rows >= least_streamed_ || std::ranges::any_of(items, &Item::by_layer);
}

void Offload::run(std::span<const Item> items, const std::function<void()>& enqueue) {
  streams_ = streams(items);
  if (streams_) {
    if (!std::exchange(answering_, {}).empty()) experts_.clear();
    return enqueue();
  }
  streamer_.forget();
  // The card rounds otherwise than the host, so a lone request must not depend on the one before.
  const auto goes_on = [&](const Item& one) {
    return one.start > 0 && answering_.contains(one.seq);
  };
  std::ranges::any_of(items, goes_on) ? experts_.begin_step() : experts_.clear();
  answering_.clear();
  for (const Item& item : items) answering_.insert(item.seq);
  calls_.serve(stream_, [&] {
    enqueue();
    experts_.start_copies();
  });
}

bool Offload::begin_layer(int layer) {
  if (!streams_) return false;
  if (on_host_.contains(layer)) streamer_.require(layer);
  return on_host_.contains(layer);
}

// Even past the step's last layer: a prompt that goes layer by layer will soon be back.
void Offload::end_layer(int layer) {
  if (const auto next = on_host_.upper_bound(layer); streams_ && next != on_host_.end())
    streamer_.fetch(*next);
}

}  // namespace pd::cuda
