#pragma once

#include <map>
#include <string>
#include <vector>

#include "model/model.h"
#include "model/roles.h"

namespace pd {

// A tensor that the model needs. `rows` is a vector's size too.
struct WantedTensor {
  Role role = Role::kEmbedding;
  int layer = 0;
  int rows = 0;
  int cols = 0;
  // Its first row and all the rows, if a file fuses it with its siblings.
  int fused_first = 0;
  int fused_rows = 0;
  // Which of how many experts, or heads with a matrix each; 0 of 0 for another tensor.
  int expert = 0;
  int experts = 0;
  // The rows of each role that a file may join it with, its own too, and how many heads share them.
  std::map<Role, int> joined;
  int heads = 1;
};

// Finds tensors by role, and undoes the ways in which files fuse and stack them. Each goes into
// Model::stored, and the model keeps whatever had to be made for it.
class TensorReader {
 public:
  // With `shapes_only`, no matrix is read, and one that would be copied comes without its data.
  TensorReader(Model& model, const TensorTable& table, int threads, bool shapes_only);

  bool has(Role role) const;
  // A view of the file, unless its rows lie across the file's or are plain ones in turn.
  Matrix matrix(const WantedTensor& wanted);
  std::vector<float> vector(const WantedTensor& wanted);
  // All of a small tensor. A file may give it more or fewer dimensions of 1, or fold a vector.
  std::vector<float> numbers(Role role, int layer, const std::vector<int>& shape);

 private:
  struct Found {
    const TensorPlace* place = nullptr;
    std::string name;
    bool present = false;
  };
  // Where the wanted rows lie among those of one expert, or of the whole tensor.
  struct Rows {
    int first = 0;
    int step = 1;
    int total = 0;
  };

  Found find(const WantedTensor& wanted) const;
  static Rows rows_of(const WantedTensor& wanted, const TensorPlace& place);
  const Matrix& get(const std::string& name, const std::vector<int>& shape);
  Matrix view(const Matrix& whole, int first, int step, int count);
  Matrix gather(const Matrix& whole, const WantedTensor& wanted, Rows rows, bool transposed);
  Matrix part_of_joined(const WantedTensor& wanted, const Found& found);
  Matrix pick(const Matrix& whole, const std::vector<int>& rows);
  Matrix transpose(const Matrix& matrix);
  std::byte* room_for(const Matrix& copy);
  void finish(std::vector<float>& values, TensorPlace::Form form) const;
  void note(Role role, int layer, const std::vector<float>& values, DType type = DType::kF32);

  Model& model_;
  const TensorTable& table_;
  int threads_;
  bool shapes_only_;
  std::string prefix_;
  std::map<std::string, Matrix> read_;  // so that a fused tensor is asked for once
  bool from_mlx_ = false;
  bool has_room_ = false;
};

// Throws Error unless all the model's matrices, as `type`, fit in free memory.
void require_memory(const ModelSpec& spec, DType type);

}  // namespace pd
