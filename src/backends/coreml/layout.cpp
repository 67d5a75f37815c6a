#include "backends/coreml/layout.h"

#include <algorithm>

#include "base/error.h"
#include "device/backend.h"

namespace pd::coreml {
namespace {

constexpr int kDefaultContext = 2048;
constexpr int kMaxContext = 1 << 17;
constexpr int kMaxChunk = 1 << 12;
// Larger packages are reported to fail in the Neural Engine's compiler or to fall to the CPU.
constexpr std::size_t kPackageBytes = std::size_t{400} << 20;
constexpr std::size_t kMaxLayersByDefault = 6;

int choose_layers_per_package(const ModelSpec& spec, bool int8) {
  const std::size_t layer_bytes = spec.layer_parameters() / spec.layer_count() * (int8 ? 1 : 2);
  return static_cast<int>(
      std::clamp<std::size_t>(kPackageBytes / layer_bytes, 1, kMaxLayersByDefault));
}

}  // namespace

Layout make_layout(const ModelSpec& spec, const ExportOptions& options) {
  require_features("Core ML", spec, kFeatures);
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
  Layout layout = {.int8 = options.int8, .attention = options.attention};
  layout.context = options.context > 0 ? options.context : std::min(kDefaultContext, spec.context);
  layout.past = round_up(layout.context, kRowElements);
  layout.chunk = std::min(options.chunk, layout.past);
  layout.layers_per_package =
      std::min(spec.layer_count(), options.layers_per_package > 0
                                       ? options.layers_per_package
                                       : choose_layers_per_package(spec, options.int8));
  for (int first = 0; first < spec.layer_count(); first += layout.layers_per_package) {
    layout.packages.push_back(
        {first, std::min(first + layout.layers_per_package, spec.layer_count())});
  }
  for (int layer = 0; layer < spec.layer_count(); ++layer) {
    const int window = spec.attention(layer).window;
    layout.windows.push_back(window < layout.context ? window : 0);
  }
  return layout;
}

namespace feature {

std::string mask(int window) { return window > 0 ? fmt::format("mask_{}", window) : "mask"; }
std::string past_keys(int layer) { return fmt::format("k_past_{}", layer); }
std::string past_values(int layer) { return fmt::format("v_past_{}", layer); }
std::string new_keys(int layer) { return fmt::format("k_new_{}", layer); }
std::string new_values(int layer) { return fmt::format("v_new_{}", layer); }

}  // namespace feature
}  // namespace pd::coreml
