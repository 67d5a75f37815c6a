#include "backends/mlx/module/kv_coder.h"

#include <array>

#include "device/kv_q8.h"

namespace pd::mlx {
namespace {

mx::array all_steps() {
  std::array<float, q8::kNotFinite + 1> steps;
  for (unsigned scale = 0; scale < steps.size(); ++scale) steps[scale] = q8::step_of(scale);
  return mx::array(steps.data(), {static_cast<int>(steps.size())});
}

// From [..., dim] to [..., blocks, q8::kBlock], and back.
mx::array in_blocks(mx::array heads) {
  const int blocks = q8::blocks_in(heads.shape(-1));
  mx::Shape padding = heads.shape();
  padding.back() = blocks * q8::kBlock - padding.back();
  if (padding.back() > 0) heads = mx::concatenate({heads, mx::zeros(padding, heads.dtype())}, -1);
  return mx::unflatten(heads, -1, {blocks, q8::kBlock});
}

mx::array in_heads(const mx::array& blocks, int dim) {
  const mx::array padded = mx::flatten(blocks, -2, -1);
  return part(padded, static_cast<int>(padded.ndim()) - 1, {0, dim});
}

mx::array codes_of(const mx::array& numbers, const mx::array& steps) {
  constexpr float kMost = q8::kMostCode;
  return mx::clip(mx::round(numbers / steps), mx::array(-kMost), mx::array(kMost));
}

}  // namespace

KvCoder::KvCoder(DType decoded_type)
    : steps_(all_steps()),
      multiply_(
          fuse([type = dtype_of(decoded_type)](const mx::array& codes, const mx::array& steps) {
            return mx::astype(mx::astype(codes, mx::float32) * steps, type);
          })) {}

// This follows q8::scale_for.
KvCoder::Coded KvCoder::encode(const mx::array& heads) const {
  const mx::array rounded = in_blocks(mx::astype(mx::astype(heads, mx::float16), mx::float32));
  const mx::array finite = mx::all(mx::abs(rounded) <= q8::kLargestHalf, -1, /*keepdims=*/true);
  const mx::array numbers = mx::where(finite, rounded, mx::array(0.0F));
  const mx::array largest = mx::max(mx::abs(numbers), -1, /*keepdims=*/true);
  const mx::array wanted =
      mx::clip(largest * q8::kStepShare, mx::array(q8::step_of(q8::kLeastScale)),
               mx::array(q8::step_of(q8::kMostScale)));
  const auto whole = [](unsigned number) { return mx::array(static_cast<int>(number)); };
  const mx::array below = mx::right_shift(mx::view(wanted, mx::int32) - 1, whole(q8::kFloatShift)) -
                          whole(q8::kFloatBias);
  const mx::array step = mx::take(steps_, below + 1);
  const mx::array reached =
      codes_of(largest, step) * step <= mx::take(steps_, below) * q8::kMostCode;
  const mx::array scales =
      mx::maximum(mx::where(reached, below, below + 1), whole(q8::kLeastScale));
  return {
      in_heads(mx::astype(codes_of(numbers, mx::take(steps_, scales)), mx::int8), heads.shape(-1)),
      mx::squeeze(mx::astype(mx::where(finite, scales, whole(q8::kNotFinite)), mx::uint8), -1)};
}

mx::array KvCoder::decode(const Coded& coded) const {
  const mx::array steps = mx::expand_dims(mx::take(steps_, coded.scales), -1);
  return in_heads(multiply_(in_blocks(coded.codes), steps), coded.codes.shape(-1));
}

}  // namespace pd::mlx
