#pragma once

#include <memory>

#include "backends/cuda/kernels/repack.h"
#include "backends/cuda/weights.h"
#include "device/host_products.h"

namespace pd::cuda {

// The host's one copy of the projections that lie there, which both it and the card read.
class HostWeights {
 public:
  HostWeights(const DeviceWeights& weights, const MakeHostProducts& make, int threads, bool pins);

  HostProducts& products() const { return *products_; }

  // Those experts of a projection's part, and how to make the part from a copy of them. That lacks
  // only `from` and `out`.
  std::span<const std::byte> bytes_of(const Projection& weight, int part, Range experts) const;
  Repack recipe(const Projection& weight, int part) const;

 private:
  std::unique_ptr<HostProducts> products_;
  // Without that, a copy is several times slower, and holds up the thread that asks for it.
  Owned<void*, cudaHostUnregister> pinned_;
};

// For a source whose matrices lie as they do in HostProducts.
Repack recipe_for(const Projection::Source& source, const DeviceMatrix& to, int lanes);

}  // namespace pd::cuda
