#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/mapped_file.h"
#include "model/gguf/metadata.h"
#include "model/gguf/types.h"

namespace pd::gguf {

struct Tensor {
  std::vector<int> shape;  // slowest first, as in Hugging Face files
  std::uint32_t type_id = 0;
  const TensorType* type = nullptr;  // null if we cannot read it; then `bytes` is empty
  std::span<const std::byte> bytes;
  const MappedFile* file = nullptr;
};

using Tensors = std::map<std::string_view, Tensor>;

// One mapped GGUF file, whose header has been checked against its size. No tensor is read.
class File {
 public:
  // Throws Error naming the file.
  explicit File(const std::filesystem::path& path, const MapFile& map = map_file);

  // Whether a file's first bytes have its whole header, or show that it has no valid one.
  static bool holds_header(std::string_view head);

  // The file that has the model's metadata: `path`, or the first part if it is one of several.
  static std::unique_ptr<const File> open_first(const std::filesystem::path& path,
                                                const MapFile& map = map_file);

  const std::string& name() const { return name_; }
  const Metadata& metadata() const { return metadata_; }
  const Tensors& tensors() const { return tensors_; }

  // Gives back the memory behind the header, most of which is vocabulary. It stays readable.
  void release_header() const { mapped_->release(header_); }

  bool is_stand_in() const { return mapped_->is_stand_in(); }
  // Even the names and the metadata are read in place; see MappedFile::check.
  void check_files() const { mapped_->check(); }
  std::string stamp() const { return mapped_->stamp(); }

 private:
  void read_tensors(Cursor& cursor, std::uint64_t count);

  std::string name_;
  std::unique_ptr<MappedFile> mapped_;
  std::span<const std::byte> header_;
  Metadata metadata_;
  Tensors tensors_;
};

// A whole model: one file, or all the parts of a split one.
class Parts {
 public:
  // Throws Error naming the file at fault.
  explicit Parts(const std::filesystem::path& any_part, const MapFile& map = map_file);

  const File& first() const { return *files_.front(); }
  const Tensors& tensors() const { return tensors_; }

  // Throws Error unless the tensor is there, with this shape and a type that we can read.
  const Tensor& require(std::string_view name, const std::vector<int>& shape) const;

  void check_files() const;
  std::string stamp() const;

 private:
  std::vector<std::unique_ptr<const File>> files_;
  Tensors tensors_;
};

}  // namespace pd::gguf
