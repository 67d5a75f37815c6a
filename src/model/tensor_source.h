#pragma once

#include <string>
#include <vector>

#include "model/matrix.h"

namespace pd {

// The rows that a tensor of this shape comes back with.
inline int rows_in(const std::vector<int>& shape) {
  int rows = 1;
  for (std::size_t i = 0; i + 1 < shape.size(); ++i) rows *= shape[i];
  return rows;
}

// Where a model's tensors come from, by the names that its TensorTable gives.
class TensorSource {
 public:
  virtual ~TensorSource() = default;

  virtual bool has(const std::string& name) const = 0;
  // As it is stored, which for a quantised tensor may not be the shape of its weights. Empty if the
  // tensor is missing.
  virtual std::vector<int> stored_shape(const std::string& /*name*/) const { return {}; }

  // `shape` has one to three dimensions. A vector comes back as one row, and a stack of matrices
  // with one below the other. The data lives as long as the source. Throws Error if the tensor is
  // missing or has another shape or an unusable type.
  virtual Matrix get(const std::string& name, const std::vector<int>& shape) = 0;

  // Called when the model has all its tensors. Throws Error if one that is left over would matter.
  virtual void refuse_unread() const {}

  // See Model::check_files.
  virtual void check_files() const {}
  // MappedFile::stamp of all its files, or "" if it has none.
  virtual std::string stamp() const { return ""; }
};

}  // namespace pd
