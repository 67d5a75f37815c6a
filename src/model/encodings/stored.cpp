#include "model/encodings/stored.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/error.h"

namespace pd::encodings {
namespace {

// 0 for a type that no encoding has.
int bytes_each(const std::string& dtype) {
  if (dtype == "F32" || dtype == "I32" || dtype == "U32") return 4;
  if (dtype == "F16" || dtype == "BF16") return 2;
  return dtype == "U8" || dtype == "I8" || dtype == "F8_E4M3" || dtype == "F8_E8M0" ? 1 : 0;
}

}  // namespace

float Tensor::number(std::size_t index) const {
  if (bytes_each(dtype) == 1) return std::ldexp(1.0F, static_cast<int>(bytes[index]) - kE8M0Bias);
  const DType type = dtype == "F32" ? DType::kF32 : dtype == "F16" ? DType::kF16 : DType::kBF16;
  float value = 0;
  convert(&bytes[index * size_of(type)], type, &value, DType::kF32, 1);
  return value;
}

std::uint32_t Tensor::word(std::size_t index) const {
  std::uint32_t value = 0;
  std::memcpy(&value, &bytes[index * sizeof(value)], sizeof(value));
  return value;
}

void Tensor::release(Range rows, int total) const {
  const std::size_t each = bytes.size() / total;
  file->release(bytes.subspan(rows.begin * each, rows.size() * each));
}

std::vector<int> Shape::with(int rows, int cols) const {
  if (sizes.size() > 2) return {matrices(), rows, cols};
  return {rows, cols};
}

void Tensors::add(Tensor tensor) {
  Tensor& slot = all_[tensor.name];
  slot = std::move(tensor);
}

const Tensor* Tensors::find(const std::string& name) const {
  const auto found = all_.find(name);
  return found == all_.end() ? nullptr : &found->second;
}

const Tensor& Tensors::require(const std::string& name) const {
  const Tensor* tensor = find(name);
  if (!tensor) {
    fail("{} lacks the tensor {}, which its config.json calls for; get a complete copy",
         folder_.string(), name);
  }
  return *tensor;
}

const Tensor& Tensors::require(const std::string& name, const std::vector<int>& shape) const {
  const Tensor& tensor = require(name);
  if (!std::ranges::equal(tensor.shape, shape)) {
    refuse(tensor, fmt::format("has shape {}, but config.json implies {}; use the matching config",
                               tensor.shape, shape));
  }
  check_size(tensor);
  return tensor;
}

void Tensors::check_size(const Tensor& tensor) const {
  double needed = bytes_each(tensor.dtype);  // which no shape can make wrap
  if (needed == 0) refuse_type(tensor);
  for (const std::uint64_t size : tensor.shape) needed *= static_cast<double>(size);
  if (static_cast<double>(tensor.bytes.size()) != needed) {
    fail("{} has {} bytes for {}, whose shape needs {:.0f}; download it again", folder_.string(),
         tensor.bytes.size(), tensor.name, needed);
  }
}

DType Tensors::float_type(const Tensor& tensor) const {
  if (tensor.dtype == "F32") return DType::kF32;
  if (tensor.dtype == "F16") return DType::kF16;
  if (tensor.dtype != "BF16") refuse_type(tensor);
  return DType::kBF16;
}

Matrix Tensors::plain(const std::string& name, const Shape& shape) const {
  const DType type = float_type(require(name));
  const Tensor& tensor = require(name, shape.sizes);
  return {type, shape.rows(), shape.cols(), tensor.bytes.data(), tensor.file};
}

void Tensors::refuse_type(const Tensor& tensor) const {
  refuse(tensor,
         fmt::format("has type {:?}; use the model's f32, f16 or bf16 release", tensor.dtype));
}

void Tensors::refuse(const Tensor& tensor, const std::string& what) const {
  fail("{}: the tensor {} {}", folder_.string(), tensor.name, what);
}

// Above a count of 1, at most one power of two fits.
int span_of(int size, std::uint64_t count) {
  if (count == 1) return size;
  for (int span = 1; span < size; span *= 2) {
    if (ceil_div(size, span) == count) return span;
  }
  return 0;
}

int block_within(int cols, int group) {
  for (const int block : {128, 64, 32}) {
    if (cols % block == 0 && group % block == 0) return block;
  }
  return 0;
}

ScaleGrid::ScaleGrid(const Tensors& tensors, const Tensor& scales, const Shape& shape)
    : tensor_(&scales), rows_(shape.rows()), rows_each_(shape.rows_each()) {
  tensors.check_size(scales);
  std::vector<std::uint64_t> sizes = scales.shape;
  bool fits = true;
  if (scales.bytes.size() == bytes_each(scales.dtype)) {
    sizes.clear();
    rows_each_ = rows_;
  } else if (shape.sizes.size() > 2) {
    fits = sizes.front() == shape.matrices();
    sizes.erase(sizes.begin());
  }
  if (sizes.size() == 4 && sizes[1] == 1 && sizes[3] == 1)
    sizes = {sizes[0], sizes[2]};  // ModelOpt
  fits = fits && sizes.size() <= 2;
  sizes.resize(2, 1);
  tile_rows_ = span_of(rows_each_, sizes[0]);
  tile_cols_ = span_of(shape.cols(), sizes[1]);
  if (!fits || tile_rows_ == 0 || tile_cols_ == 0) {
    tensors.refuse(scales,
                   fmt::format("has shape {}, which does not tile a weight of shape {}; use "
                               "the matching config",
                               scales.shape, shape.sizes));
  }
  down_ = static_cast<int>(sizes[0]);
  across_ = static_cast<int>(sizes[1]);
}

std::size_t ScaleGrid::index(int row, int col) const {
  const std::size_t tile_row = row / rows_each_ * down_ + row % rows_each_ / tile_rows_;
  return tile_row * across_ + col / tile_cols_;
}

}  // namespace pd::encodings
