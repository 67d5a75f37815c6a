#include "model/spec.h"

namespace pd {

std::size_t ModelSpec::layer_parameters() const {
  const std::size_t rows = std::size_t{2} * (q_dim() + kv_dim()) + std::size_t{3} * intermediate;
  return rows * hidden * layers;
}

std::size_t ModelSpec::embedding_parameters() const {
  return static_cast<std::size_t>(vocab) * hidden;
}

}  // namespace pd
