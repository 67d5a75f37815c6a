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
  // Which of how many experts; 0 of 0 for another tensor.
  int expert = 0;
  int experts = 0;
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

  Model& model_;
  const TensorTable& table_;
  int threads_;
  bool shapes_only_;
  std::string prefix_;
  std::map<std::string, Matrix> read_;  // so that a fused tensor is asked for once
  bool has_room_ = false;
};

// Throws Error unless all the model's matrices, as `type`, fit in free memory.
void require_memory(const ModelSpec& spec, DType type);

}  // namespace pd
