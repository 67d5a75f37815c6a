#pragma once

#include <functional>
#include <map>
#include <set>
#include <span>
#include <vector>

#include "backends/coreml/chunk.h"
#include "backends/coreml/executor.h"
#include "device/flat_kv.h"

namespace pd::coreml {

using LayerKv = FlatKv<Half>;

// Takes consecutive chunks of one sequence through one package. A function's inputs keep the past
// KV, so each chunk adds only its own. Its references must outlive it.
class GroupPass {
 public:
  // The package's function for one of the layout's pasts.
  using FunctionFor = std::function<LoadedPackage&(int past)>;

  // `kv` has all layers of the sequence.
  GroupPass(const Model& model, const Layout& layout, FunctionFor function_for, Range layers,
            std::span<LayerKv> kv)
      : model_(model),
        layout_(layout),
        function_for_(std::move(function_for)),
        layers_(layers),
        kv_(kv) {}

  // Replaces `hidden` with the group's result, and puts the chunk's KV after the sequence's.
  // Throws Error if the call fails, or if a number that goes in or arises is not finite.
  void run(const Chunk& chunk, std::vector<Half>& hidden, PrefillStatistics& statistics);

 private:
  void write(const std::string& name, std::span<const Half> columns);
  void write_handed(const char* part, int layer, Range columns, std::span<const Half> numbers);
  void prepare_attention(const Chunk& chunk, int layer, const AttentionSpec& spec);
  void prepare_state(int layer, const ConvSpec& conv);
  void prepare_layer_inputs(const Chunk& chunk);
  void keep(int layer, Range positions);

  const Model& model_;
  const Layout& layout_;
  FunctionFor function_for_;
  Range layers_;
  std::span<LayerKv> kv_;

  int past_ = 0;                       // of the function in use
  LoadedPackage* function_ = nullptr;  // whose inputs hold the KV before position `held_`
  int held_ = 0;
  std::set<std::string> written_;                     // for this chunk, of what layers share
  std::map<std::string, std::vector<Half>> results_;  // by the output's name
};

}  // namespace pd::coreml
