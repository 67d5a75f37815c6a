#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <optional>

#include "model/bit_stream.h"
#include "model/encodings/decoders.h"

namespace pd::encodings {
namespace {

// What a row is scaled by beside its groups' factors.
struct RowScales {
  enum Use { kTimes, kOver, kLargest };

  ScaleGrid grid;
  Use use = kTimes;

  void apply(int row, CodedRow& out) const {
    constexpr float kLargestNvfp4 = 448 * 6;
    const float number = grid.at(row);
    if (use == kOver) return out.set_row_scale(1, number);
    out.set_row_scale(use == kTimes ? number : number / kLargestNvfp4);
  }
};

// Every format has the codes of a row together, lowest bits first.
class Floats : public Quantised {
 public:
  Floats(const Scheme& scheme, const char* name, const Tensor& codes, int rows,
         const std::optional<ScaleGrid>& groups, const std::optional<RowScales>& of_rows)
      : Quantised(scheme, name), codes_(codes), rows_(rows), groups_(groups), of_rows_(of_rows) {}

  void decode(int row, CodedRow& out) const override {
    unpack_codes(stored(row).data(), scheme().bits, out.codes);
    if (!groups_) {
      std::ranges::fill(out.group_scales, kE8M0Bias);
    } else if (scheme().microscaled()) {
      std::memcpy(out.group_scales.data(), &groups_->tensor().bytes[groups_->index(row)],
                  out.group_scales.size());
    } else {
      for (int block = 0, col = 0; col < std::ssize(out.codes); ++block, col += scheme().block) {
        out.set_block_scale(block, groups_->at(row, col));
      }
      return;
    }
    of_rows_ ? of_rows_->apply(row, out) : out.set_row_scale(1);
  }

  std::span<const std::byte> stored(int row) const override {
    const std::size_t each = codes_.bytes.size() / rows_;
    return codes_.bytes.subspan(row * each, each);
  }

  void release(Range rows) const override {
    codes_.release(rows, rows_);
    if (groups_) groups_->release(rows);
  }

 private:
  const Tensor& codes_;
  int rows_;
  std::optional<ScaleGrid> groups_;
  std::optional<RowScales> of_rows_;
};

const Tensor* find_scales(const Tensors& tensors, const std::string& name) {
  for (const std::string& each :
       {name + "_scale", name + "_scale_inv", name + "_scales", module_of(name) + ".scales"}) {
    if (const Tensor* tensor = tensors.find(each)) return tensor;
  }
  return nullptr;
}

// NVFP4's second level, as ModelOpt, compressed-tensors and MLX have it.
std::optional<RowScales> find_global_scale(const Tensors& tensors, const std::string& name,
                                           const Shape& shape) {
  for (const auto& [each, use] : {std::pair{name + "_scale_2", RowScales::kTimes},
                                  {name + "_global_scale", RowScales::kOver},
                                  {module_of(name) + ".global_scale", RowScales::kLargest}}) {
    const Tensor* tensor = tensors.find(each);
    if (!tensor) continue;
    tensors.float_type(*tensor);
    const ScaleGrid grid(tensors, *tensor, shape);
    if (grid.across() > 1 || (grid.tile_rows() > 1 && grid.tile_rows() < shape.rows_each())) {
      tensors.refuse(*tensor,
                     "has several scales for one matrix; use another release of the model");
    }
    return RowScales{grid, use};
  }
  return std::nullopt;
}

// 4 or 8, once the codes are known to fit the shape.
int checked_bits(const Tensors& tensors, const Tensor& codes, const Shape& shape) {
  const int cols = shape.cols();
  const bool words = codes.dtype == "U32";
  const bool bytes =
      codes.dtype == "F8_E4M3" || (words && !codes.shape.empty() && codes.shape.back() == cols / 4);
  if (cols % 32 != 0) {
    tensors.refuse(codes, fmt::format("is {} wide, and FP8 and FP4 need a multiple of 32; use the "
                                      "model's f16 or bf16 release",
                                      cols));
  }
  std::vector<int> stored = shape.with_cols(cols / (bytes ? 1 : 2) / (words ? 4 : 1));
  if (codes.name.ends_with("_blocks")) {
    stored.back() /= 16;
    stored.push_back(16);
  }
  tensors.require(codes.name, stored);
  return bytes ? 8 : 4;
}

}  // namespace

std::unique_ptr<Quantised> find_floats(const Tensors& tensors, const std::string& name,
                                       const Shape& shape) {
  const Tensor* codes = find_codes(tensors, name);
  const Tensor* scales = find_scales(tensors, name);
  if (!codes || !scales) return nullptr;
  const bool by_mlx =
      codes->dtype == "U32" && scales->dtype == "U8" && !tensors.find(module_of(name) + ".biases");
  if (!by_mlx && codes->dtype != "U8" && codes->dtype != "F8_E4M3") return nullptr;

  const int bits = checked_bits(tensors, *codes, shape);
  const ScaleGrid grid(tensors, *scales, shape);
  const bool powers = scales->dtype == "U8" || scales->dtype == "F8_E8M0";
  const auto in_groups = [&](int group) {
    return grid.tile_rows() == 1 && grid.tile_cols() == group;
  };
  const auto make = [&](const Scheme& scheme, const char* type) {
    const std::optional<RowScales> global = find_global_scale(tensors, name, shape);
    if (global && !scheme.microscaled())
      tensors.refuse(global->grid.tensor(),
                     "scales blocks of FP8 again; use another release of the model");
    return std::make_unique<Floats>(scheme, type, *codes, shape.rows(), grid, global);
  };
  if (bits == 4) {
    if (powers && in_groups(32)) return make(fp4_scheme(FactorType::kE8M0), "mxfp4");
    if ((by_mlx || scales->dtype == "F8_E4M3") && in_groups(16)) {
      return make(fp4_scheme(FactorType::kE4M3), "nvfp4");
    }
    tensors.refuse(*scales,
                   "has the type and shape of neither MXFP4's scales nor NVFP4's; use the "
                   "model's f16 or bf16 release, or a GGUF file");
  }
  if (powers && in_groups(32)) return make(mxfp8_scheme(), "mxfp8");
  if (!powers) tensors.float_type(*scales);
  if (grid.across() == 1 && !find_global_scale(tensors, name, shape)) {
    return std::make_unique<Floats>(mxfp8_scheme(), "fp8", *codes, shape.rows(), std::nullopt,
                                    RowScales{grid});
  }
  const int block = block_within(shape.cols(), grid.tile_cols());
  if (block == 0)
    tensors.refuse(*scales, "has groups of under 32 weights; use a release with larger ones");
  return make(fp8_scheme(block), "fp8");
}

}  // namespace pd::encodings
