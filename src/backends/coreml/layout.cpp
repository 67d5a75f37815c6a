#include "backends/coreml/layout.h"

#include <algorithm>
#include <cmath>

#include "backends/coreml/package/program.h"
#include "base/error.h"
#include "device/backend.h"

namespace pd::coreml {
namespace {

constexpr int kMaxContext = 1 << 17;
constexpr int kMaxChunk = 1 << 12;
constexpr int kOneCapacity = 2048;  // by default, since every call then pays for it

// Larger packages are reported to fail in the Neural Engine's compiler or to fall to the CPU.
constexpr std::size_t kPackageBytes = std::size_t{400} << 20;
constexpr std::size_t kMaxLayersByDefault = 6;

void check_ranges(const ExportOptions& options) {
  if (options.chunk < 1 || options.chunk > kMaxChunk) {
    fail<UsageError>("a Core ML chunk of {} tokens is out of range; use 1 to {}", options.chunk,
                     kMaxChunk);
  }
  if (options.context < 0 || options.context > kMaxContext) {
    fail<UsageError>("a Core ML context of {} tokens is out of range; use 1 to {}", options.context,
                     kMaxContext);
  }
  if (options.layers_per_package < 0) {
    fail<UsageError>("a Core ML package cannot hold {} layers; use 1 or more",
                     options.layers_per_package);
  }
  if (options.macos == 14 && options.weights >= ExportOptions::Weights::kPalette8) {
    fail<UsageError>("Core ML weights of {} need macOS 15; use q8 or f16", options.weights_name());
  }
}

int choose_layers_per_package(const ModelSpec& spec, ExportOptions::Weights weights) {
  const std::size_t layer_bytes = spec.layer_parameters() / spec.layer_count() *
                                  (weights == ExportOptions::Weights::kF16 ? 2 : 1);
  return static_cast<int>(
      std::clamp<std::size_t>(kPackageBytes / layer_bytes, 1, kMaxLayersByDefault));
}

// Each function has four times the keys of the one before, so few need compiling.
std::vector<int> choose_pasts(const Layout& layout) {
  int most = round_up(layout.context, kRowElements);
  if (layout.context <= kMaxAxis) most = std::min(most, kMaxAxis - layout.chunk);
  std::vector<int> pasts;
  const int chunk = round_up(layout.chunk, kRowElements);
  for (int keys = 4 * chunk; layout.macos > 14 && 3 * keys <= 2 * most; keys *= 4)
    pasts.push_back(keys - chunk);
  pasts.push_back(most);
  return pasts;
}

// Where every branch ends in a norm, the weights bound the hidden state. Gemma 3's passes 500,000.
float choose_hidden_scale(const Model& model) {
  const ModelSpec& spec = model.spec;
  const auto has_norms = [](const LayerSpec& layer) { return layer.output_norm_eps.has_value(); };
  if (!std::ranges::all_of(spec.layers, has_norms)) return kBranchScale;
  float bound = 0;
  for (int channel = 0; channel < spec.hidden; ++channel) {
    float sum = 0;
    for (const LayerWeights& w : model.layers) {
      for (const auto* gain :
           {&w.mixer_output_norm, &w.feed_forward_output_norm, &w.input.out_norm})
        sum += gain->empty() ? 0 : std::abs((*gain)[channel]);
      bound = std::max(bound, sum);
      sum *= std::abs(w.scale);
    }
  }
  bound *= std::sqrt(static_cast<float>(spec.hidden));
  // With less, a token's embedding would lose bits.
  constexpr float kLeast = 1.F / 1024;
  float scale = kBranchScale;
  while (scale > kLeast && bound * scale > 32768) scale /= 2;
  return scale;
}

}  // namespace

std::string Layout::function(int past) const {
  return pasts.size() == 1 ? kOnlyFunction : fmt::format("past_{}", past);
}

int Layout::columns(int past, int window) const {
  return window > 0 ? std::min(past, round_up(window, kRowElements)) : past;
}

Layout make_layout(const Model& model, const ExportOptions& options) {
  const ModelSpec& spec = model.spec;
  require_features("Core ML", spec, kFeatures);
  check_ranges(options);

  Layout layout = {options};
  if (layout.macos == 0) layout.macos = 15;
  if (layout.context == 0)
    layout.context = std::min(layout.macos == 14 ? kOneCapacity : kMaxAxis, spec.context);
  layout.chunk = std::min(layout.chunk, round_up(layout.context, kRowElements));
  layout.pasts = choose_pasts(layout);
  layout.hidden_scale = choose_hidden_scale(model);

  if (layout.layers_per_package == 0)
    layout.layers_per_package = choose_layers_per_package(spec, layout.weights);
  layout.layers_per_package = std::min(layout.layers_per_package, spec.layer_count());
  layout.last_layer = spec.last_kv_layer();
  for (int first = 0; first <= layout.last_layer; first += layout.layers_per_package) {
    layout.packages.push_back(
        {first, std::min(first + layout.layers_per_package, layout.last_layer + 1)});
  }
  for (int layer = 0; layer < layout.last_layer; ++layer) {
    const auto* attention = std::get_if<AttentionSpec>(&spec.layers[layer].mixer);
    if (attention && attention->kv_from)
      fail("Core ML lacks shared KV before a layer with its own; prefill on another device");
  }
  return layout;
}

ConvSpec conv_of(const Mixer& mixer) {
  if (const auto* linear = std::get_if<LinearAttentionSpec>(&mixer)) return linear->conv();
  const auto* alone = std::get_if<ShortConvSpec>(&mixer);
  return alone ? alone->conv : ConvSpec();
}

namespace feature {
namespace {

std::string numbered(const char* name, int number) {
  return number > 0 ? fmt::format("{}_{}", name, number) : name;
}

}  // namespace

std::string cos(int rope) { return numbered("rope_cos", rope); }
std::string sin(int rope) { return numbered("rope_sin", rope); }
std::string mask(int window) { return numbered("mask", window); }
std::string growth(int layer) { return fmt::format("growth_{}", layer); }
std::string table(int layer) { return fmt::format("table_{}", layer); }
std::string past(const char* part, int layer) { return fmt::format("{}_past_{}", part, layer); }
std::string fresh(const char* part, int layer) { return fmt::format("{}_new_{}", part, layer); }

}  // namespace feature
}  // namespace pd::coreml
