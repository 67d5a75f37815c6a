#include "backends/mlx/module/rotation.h"

#include <algorithm>
#include <vector>

#include "backends/mlx/module/loading.h"

namespace pd::mlx {

Rotation::Rotation(const Rope& rope, int head_dim) {
  if (rope.dim() == 0) return;
  std::vector<float> periods = rope.frequencies;
  for (float& value : periods) value = 1 / value;  // infinite for a pair that does not turn
  periods_ = upload(periods);
  if (rope.scale == 1) return;
  std::vector<float> scale(head_dim, 1);
  std::fill_n(scale.begin(), rope.dim(), rope.scale);
  scale_ = upload(scale);
}

mx::array Rotation::operator()(const mx::array& heads, int start) const {
  if (!periods_) return heads;
  return mx::fast::rope(scale_ ? heads * *scale_ : heads, 2 * periods_->shape(0),
                        /*traditional=*/false, /*base=*/std::nullopt, /*scale=*/1, start, periods_);
}

}  // namespace pd::mlx
