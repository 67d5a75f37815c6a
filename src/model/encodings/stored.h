#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/mapped_file.h"
#include "model/matrix.h"

// The tensors of safetensors files as they are stored, for the decoders to put weights together.
namespace pd::encodings {

struct Tensor {
  std::string name;
  std::string dtype;
  std::vector<std::uint64_t> shape;
  std::span<const std::byte> bytes;
  const MappedFile* file = nullptr;

  // For a tensor of floats, E8M0 bytes among them.
  float number(std::size_t index) const;
  std::uint32_t word(std::size_t index) const;
  // Gives back the memory of these rows, out of `total`.
  void release(Range rows, int total) const;
};

// A weight's shape, which is [cols], [rows, cols] or [matrices, rows, cols].
struct Shape {
  explicit Shape(const std::vector<int>& all) : sizes(all) {}

  std::vector<int> sizes;

  int cols() const { return sizes.back(); }
  int rows_each() const { return sizes.size() > 1 ? sizes[sizes.size() - 2] : 1; }
  int matrices() const { return sizes.size() > 2 ? sizes[0] : 1; }
  int rows() const { return matrices() * rows_each(); }
  // The same matrices, with these sizes each.
  std::vector<int> with(int rows, int cols) const;
  std::vector<int> with_cols(int cols) const { return with(rows_each(), cols); }
};

// Errors name the folder and the tensor.
class Tensors {
 public:
  explicit Tensors(std::filesystem::path folder) : folder_(std::move(folder)) {}

  void add(Tensor tensor);

  const Tensor* find(const std::string& name) const;  // or null
  const Tensor& require(const std::string& name) const;
  // Throws Error unless the tensor has this shape, and the bytes for it.
  const Tensor& require(const std::string& name, const std::vector<int>& shape) const;
  void check_size(const Tensor& tensor) const;
  DType float_type(const Tensor& tensor) const;
  Matrix plain(const std::string& name, const Shape& shape) const;

  [[noreturn]] void refuse_type(const Tensor& tensor) const;
  // "FOLDER: the tensor NAME {what}"
  [[noreturn]] void refuse(const Tensor& tensor, const std::string& what) const;

 private:
  std::filesystem::path folder_;
  std::map<std::string, Tensor> all_;
};

// How many of `size` numbers share each of `count` scales, or 0 if that cannot be. The last scale
// may have fewer.
int span_of(int size, std::uint64_t count);

// The largest of 128, 64 and 32 that divides both, or 0.
int block_within(int cols, int group);

// A tensor with a scale for each tile of a weight: for all of it, a matrix, a row, a group of
// columns, or a block of rows and columns. Its shape says which.
class ScaleGrid {
 public:
  ScaleGrid(const Tensors& tensors, const Tensor& scales, const Shape& shape);

  const Tensor& tensor() const { return *tensor_; }
  int tile_rows() const { return tile_rows_; }
  int tile_cols() const { return tile_cols_; }
  int across() const { return across_; }

  std::size_t index(int row, int col = 0) const;
  float at(int row, int col = 0) const { return tensor_->number(index(row, col)); }
  void release(Range rows) const { tensor_->release(rows, rows_); }

 private:
  const Tensor* tensor_;
  int rows_;
  int rows_each_;
  int tile_rows_ = 0;
  int tile_cols_ = 0;
  int down_ = 1;  // tiles in each matrix
  int across_ = 1;
};

}  // namespace pd::encodings
