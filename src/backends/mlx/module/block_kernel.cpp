#include "backends/mlx/module/block_kernel.h"

#include <mlx/backend/metal/metal.h>
#include <mlx/fast.h>

#include "backends/mlx/module/block_dot.h"

namespace pd::mlx {
namespace {

constexpr const char* kBlockDot =
#include "backends/mlx/block_dot.inc"
    ;

// A SIMD group lies along x, its rows along y, and the tokens along z.
constexpr const char* kBlockBody = R"(
  const int lane = thread_position_in_grid.x;
  const int first = thread_position_in_grid.y * pd_metal::kRowsAtOnce;
  const long token = thread_position_in_grid.z;
  const long top = long(experts[token]) * height;
  const pd_metal::RowSums sums = pd_metal::lane_sums<BITS>(
      codes, groups, blocks, x + token * x_shape[1], x_shape[1], top + first, top + height - 1, lane);
  for (int row = 0; row < pd_metal::kRowsAtOnce; ++row) {
    const float sum = metal::simd_sum(sums.of[row]);
    if (lane == 0 && first + row < height) y[token * height + first + row] = sum;
  })";

}  // namespace

Blocks::Product make_block_kernel() {
  if (!mx::metal::is_available() || mx::default_device() != mx::Device::gpu) return {};
  return [kernel = mx::fast::metal_kernel(
              "pd_blocks", {"codes", "groups", "blocks", "x", "experts", "height"}, {"y"},
              kBlockBody, kBlockDot)](const Blocks::Arrays& w, int bits, const mx::array& x,
                                      const mx::array& experts, int height) {
    const int count = x.shape(0);
    const int groups = ceil_div<int>(height, pd_metal::kRowsAtOnce);
    return kernel({w.codes, w.groups, w.blocks, x, experts, mx::array(height)}, {{count, height}},
                  {mx::float32}, {pd_metal::kLanes, groups, count}, {pd_metal::kLanes, 2, 1},
                  {{"BITS", bits}}, std::nullopt, /*verbose=*/false, {})[0];
  };
}

}  // namespace pd::mlx
