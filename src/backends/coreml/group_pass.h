#pragma once

#include <span>
#include <vector>

#include "backends/coreml/chunk.h"
#include "backends/coreml/executor.h"
#include "device/flat_kv.h"

namespace pd::coreml {

using LayerKv = FlatKv<Half>;

// Takes consecutive chunks of one sequence through one package, and keeps the past KV in the form
// that the package reads. Its references must outlive it.
class GroupPass {
 public:
  // `kv` has all layers of the sequence; those in `layers` hold at least `start` positions.
  // Throws Error if those are not finite.
  GroupPass(const ModelSpec& spec, const Layout& layout, LoadedPackage& package, Range layers,
            std::span<LayerKv> kv, int start);

  // Replaces `hidden` with the group's result, and puts the chunk's KV after the sequence's.
  // Throws Error if the call fails, or if a result is not finite.
  void run(const Chunk& chunk, std::vector<Half>& hidden, PrefillStatistics& statistics);

 private:
  // A layer's keys, or its values.
  struct Stream {
    std::string past_name;
    std::string new_name;
    std::vector<Half>* stored = nullptr;
    std::vector<Half> past;   // [kv_dim][layout.past]; empty in the last layer
    std::vector<Half> fresh;  // [kv_dim][layout.chunk]
  };

  void extend_past(Stream& stream, Range positions) const;
  // The largest magnitude in the real columns. Throws Error unless it is finite.
  float check(std::span<const Half> output, Range positions) const;

  const ModelSpec& spec_;
  const Layout& layout_;
  LoadedPackage& package_;
  Range layers_;
  std::vector<Stream> streams_;
};

}  // namespace pd::coreml
